import json

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import special

import fpvit
from fpvit.cli.main import main
from fpvit.inference.explanations import attention_map, share_used
from fpvit.prints.canvas import Canvas, stack
from tests.support import random_network


def test_the_share_of_a_print_that_saliency_covers():
    mask, heat = np.zeros((10, 10)), np.ones((40, 40))
    mask[:5] = 1
    assert share_used(heat, Canvas(mask=mask)) == 0.8
    heat[:20, 10:] = 0
    assert share_used(heat, Canvas(mask=mask)) == 0.2


def test_attention_is_the_rollout_of_what_the_blocks_compute(shards):
    sizes = {"model.width": 8, "model.heads": 2, "model.depth": 2, "model.mlp_width": 8}
    vit = random_network("vit_concat", **sizes, **{"model.border_px": 8})
    (canvas,) = shards.read([0])
    tokens, flow = jax.jit(vit.tokens)(stack([canvas], vit.reads)), np.eye(10)
    for block in vit.blocks:
        qkv = np.asarray(block.qkv(block.attention_norm(tokens)))[0].reshape(10, 3, 2, 4)
        heads = [special.softmax(qkv[:, 0, h] @ qkv[:, 1, h].T / 2, axis=1) for h in (0, 1)]
        flow = (np.mean(heads, 0) + np.eye(10)) / 2 @ flow
        tokens = jax.jit(block.__call__)(tokens)
    found = attention_map(vit, canvas)
    assert found.shape == (64, 64)
    assert not found[:8].any()
    np.testing.assert_allclose(
        found[8:56:16, 8:56:16].ravel(), flow[0, 1:] / flow[0, 1:].sum(), 1e-4
    )


def test_explain_draws_each_print_and_lists_those_that_fail(prints, run, grey, tmp_path, capsys):
    blank, out = tmp_path / "blank.png", tmp_path / "out"
    Image.new("L", (300, 300), 255).save(blank)
    line = ["explain", prints / "000001_1.png", blank, "--model", run, "--out", out]
    assert main(list(map(str, line))) == 0
    found = json.loads((out / "explanation.json").read_text())
    assert list(found["failed"]) == ["blank"]
    entry = found["prints"]["000001_1"]
    assert f"{entry['share_of_print']['run']:.0%}" in capsys.readouterr().out
    assert np.ptp(np.asarray(Image.open(out / entry["picture"]).convert("L"))) > 200
    with pytest.raises(fpvit.InputError, match="holds no images"):
        fpvit.embed(out, run)
    with pytest.raises(fpvit.InputError, match="outside the output folder"):
        fpvit.explain(fpvit.Fingerprint(grey, name="../x"), out, run)
