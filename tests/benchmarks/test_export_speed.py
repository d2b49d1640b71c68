"""The benchmark runs, and its peers get the weights that the export does. Nothing is timed."""

import pytest
import torch
import transformers

from benchmarks import export_speed, peers, shapes


def narrow_experts(layers, device):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 32, "vocab_size": 32}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    experts = {"num_experts": 2, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, **sizes, **heads, **experts)
    return shapes.filled(config, device)


def test_the_peers_get_every_quantized_matrix():
    model = shapes.quantized(narrow_experts(1, "cpu"), "fp8")
    layers = peers.linear_layers(model)
    assert sum(layer.weight.numel() for layer in layers) == (4 + 3 * 2) * 32 * 32
    assert all(layer.weight_quantizer.amax == layer.weight.abs().max() for layer in layers[4:])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_cell_has_a_figure(device, monkeypatch, capsys):
    monkeypatch.setattr(export_speed, "SHAPES", {"narrow": narrow_experts})
    options = f"--device {device} --recipes fp8 --repeats 1 --threads {torch.get_num_threads()}"
    export_speed.main(options.split())
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "narrow" in line]
    assert [row[2] for row in rows] == ["compressed-tensors", "folded"]
    assert all(float(cell) >= 0 for row in rows for cell in row[4:7])
    assert not any("failed" in cell for row in rows for cell in row)
