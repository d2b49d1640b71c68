"""The built-in task, verifiable instruction following: use two given words in one sentence."""

import itertools
import random
import re

NOUNS = """
    apple baby bag ball basket beach bed bell bird boat book bottle box boy bread bridge brother
    cake camera candle car castle cat chair child city clock cloud coat coffee cow desk doctor dog
    door dress egg farmer fence field fire fish flag floor flower forest friend garden gate girl
    guitar hat hill horse house island key king kitchen ladder lake lamp letter lion map market
    mirror moon mountain mouse nurse ocean painter park pencil piano picture pilot pocket queen
    rabbit rain ring river road rock roof rope school ship shoe singer sister snow soldier song
    star stone storm street student sun table teacher tent tiger tower train tree truck village
    wall wheel wind window winter wolf
""".split()  # noqa: SIM905
HELD_OUT_NOUNS, HELD_OUT_PROMPTS = 24, 128
FEWEST_WORDS = 5


def reward(completion: str, words: list[str], finished: bool) -> float:
    """The share of the words that are used. It is halved unless they make one whole sentence.

    No constant answer earns much, and neither does a list of the words or a copy of the prompt.
    """
    written = re.findall(r"[a-z']+", completion.lower())
    used = sum(word in written or f"{word}s" in written for word in words) / len(words)
    one_sentence = re.fullmatch(r'"?[A-Z][^.!?\n]*[.!?]"?', completion.strip())
    own_words = len(set(written)) >= FEWEST_WORDS and not {"sentence", "words"} & set(written)
    return used if finished and one_sentence and own_words else used / 2


def rows() -> tuple[list[dict], list[dict]]:
    """The rows to train on, and the held-out ones, whose nouns training never asks for."""
    chance = random.Random(0)
    nouns = chance.sample(NOUNS, len(NOUNS))
    train, held_out = (
        list(itertools.permutations(part, 2))
        for part in (nouns[HELD_OUT_NOUNS:], nouns[:HELD_OUT_NOUNS])
    )
    return (
        [_row(*pair) for pair in chance.sample(train, 2048)],
        [_row(*pair) for pair in chance.sample(held_out, HELD_OUT_PROMPTS)],
    )


def _row(first: str, second: str) -> dict:
    request = f'Write a short sentence with the words "{first}" and "{second}".'
    # SmolLM2's template would otherwise add a system message that is longer than the request.
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": request}]
    return {"prompt": prompt, "words": [first, second]}
