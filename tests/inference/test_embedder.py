import itertools

import jax
import numpy as np
import pytest
from PIL import Image
from tqdm import tqdm

import fpvit
from fpvit.base.mesh import local_mesh
from fpvit.inference import model
from tests.rounding import assert_same_but_for_rounding, rounding_bound


@pytest.fixture(scope="module")
def embedder(run):
    return fpvit.load(run)


@pytest.fixture(scope="module")
def files(prints):
    return sorted(prints.glob("*.png"))[:10]


def test_files_images_and_arrays_embed_alike(embedder, files):
    expected = embedder(files[:3])
    assert expected.shape == (3, embedder.width)
    mixed = [Image.open(files[0]), np.asarray(Image.open(files[1])), fpvit.Fingerprint(files[2])]
    np.testing.assert_array_equal(embedder(mixed), expected)
    np.testing.assert_array_equal(embedder(mixed[1]), expected[1])
    result = embedder.compare(mixed[0], mixed[1])
    assert result.score == pytest.approx(expected[0] @ expected[1], abs=rounding_bound(256))
    scored = embedder.score(iter(mixed))
    assert scored.names == ["0", "1", files[2].stem]
    assert_same_but_for_rounding(scored.scores, expected @ expected.T, terms=256)


def test_a_generator_with_a_length_may_fill_one_buffer(embedder, files):
    def frames():
        buffer = np.array(Image.open(files[0]))
        for file in files[:3]:
            buffer[:] = Image.open(file)
            yield buffer

    np.testing.assert_array_equal(embedder(tqdm(frames(), total=3)), embedder(files[:3]))


def test_workers_give_what_one_process_does(embedder, files, run):
    arrays = (np.asarray(Image.open(file)) for file in files[:3])
    np.testing.assert_allclose(fpvit.load(run, workers=2)(arrays), embedder(files[:3]), atol=1e-4)


def test_a_failure_keeps_its_place_in_a_stream_and_stops_a_call(embedder, grey):
    given = [0 * grey, grey, 0 * grey]
    streamed = list(embedder.stream(given))
    assert [item.failure for item in streamed] == ["the image is blank", None, "the image is blank"]
    assert streamed[0].embedding is None
    result = embedder.embed(given)
    assert (result.names, result.paths, list(result.failed)) == (["1"], [""], ["0", "2"])
    np.testing.assert_array_equal(result.embeddings[0], streamed[1].embedding)
    with pytest.raises(fpvit.InputError, match="image '0': the image is blank"):
        embedder(given)


@pytest.mark.parametrize("usable", [True, False])
def test_an_endless_stream_is_read_only_a_little_ahead(usable, run, grey):
    taken = itertools.count()
    endless = (grey[100:300, 80:280] * (usable or n == 0) for n in taken)
    results = list(itertools.islice(fpvit.load(run, workers=1).stream(endless), 3))
    assert [item.name for item in results] == ["0", "1", "2"]
    assert next(taken) <= 10


def test_one_program_on_all_devices_serves_every_count(embedder, files, monkeypatch):
    embedder(files[0])
    program, outputs = model._forward_on(local_mesh()), []
    compiled = program._cache_size()

    def watched(*arguments):
        outputs.append(program(*arguments))
        return outputs[-1]

    with monkeypatch.context() as patch:
        patch.setattr(model, "_forward_on", lambda _: watched)
        assert [len(embedder(files[:count])) for count in (0, 2, 9)] == [0, 2, 9]
    assert program._cache_size() == compiled
    assert (
        len({str(shard.index) for shard in outputs[0].addressable_shards})
        == jax.local_device_count()
    )


def test_the_users_minutiae_are_used(embedder, grey, tmp_path):
    rows = [[180, 200, 44, 90], [150, 220, 90, 90], [200, 170, 10, 90]]
    (tmp_path / "a.xyt").write_text("180 200 22 90\n150 220 45 90\n200 170 5 90\n")
    from_rows = embedder(fpvit.Fingerprint(grey, minutiae=rows))
    named = fpvit.Fingerprint(grey, name="a")
    from_file = embedder(named, minutiae=tmp_path, minutiae_format="xyt-m1")
    assert_same_but_for_rounding(from_rows, from_file, terms=256)
    assert np.abs(from_rows - embedder(grey)).max() > 0.01
    with pytest.raises(fpvit.InputError, match="needs a name"):
        embedder(grey, minutiae=tmp_path, minutiae_format="xyt-m1")
    with pytest.raises(fpvit.InputError, match=r"Fingerprint\(image, minutiae="):
        embedder(grey, minutiae=rows)
