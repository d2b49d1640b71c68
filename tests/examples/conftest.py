import pytest

from tests.support.examples import EXAMPLES, digit_model


@pytest.fixture(scope="module", autouse=True)
def importable():
    """As for a script in that folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        patch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
        import rl.cli
        import rl.journal  # noqa: F401  imported once, before the ranks fork

        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return digit_model(tmp_path_factory.mktemp("model"), "qwen3")
