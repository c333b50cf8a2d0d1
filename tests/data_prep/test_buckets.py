import shutil

import numpy as np
import pytest
from fake_buckets import REQUESTS, FakeBuckets, on_disk

import fpvit
from fpvit.base.storage import any_path
from fpvit.base.text_files import read_table
from fpvit.data.dataset import Dataset
from fpvit.data_prep.layouts import list_prints
from fpvit.data_prep.shard_writer import Stamps, input_digest
from fpvit.front_ends.resolver import find_sources
from fpvit.front_ends.sources import make_canvases
from fpvit.prints.files import walk
from tests.support import SMALL_CANVAS, save, touch


def upload(folder, url):
    shutil.copytree(folder, on_disk(url))
    return url


def test_bucket_to_bucket_gives_the_local_shards(few, grey, bucket, tmp_path, monkeypatch):
    (few / "000002_3.png").write_bytes(b"")
    save(grey, few / "odd #?%20*[1]_1.wsq")
    (few / "notes.txt").touch()
    local = fpvit.prepare(few, tmp_path / "out", canvas=SMALL_CANVAS)
    source, out = upload(few, f"{bucket}/few"), f"{bucket}/out [1]"
    monkeypatch.chdir(touch(tmp_path / "empty", ".keep"))
    remote = fpvit.prepare(source, out, canvas=SMALL_CANVAS, workers=2)
    assert (str(remote.path), len(remote), len(remote.failed)) == (out, 5, 1)
    assert remote.document | {"input_digest": ""} == local.document | {"input_digest": ""}
    np.testing.assert_equal(Dataset(on_disk(out)).read(range(5)), local.read(range(5)))
    stored = {file.name for file in on_disk(out).rglob("*") if file.is_file()}
    assert stored == {file.name for file in local.path.iterdir()} - {".lock"}
    assert not list(walk(tmp_path / "empty"))

    assert fpvit.prepare(source, out, canvas=SMALL_CANVAS).document == remote.document
    on_disk(f"{source}/000001_1.png").touch()
    with pytest.raises(fpvit.InputError, match="other images, labels or settings"):
        fpvit.prepare(source, out, canvas=SMALL_CANVAS)
    with pytest.raises(fpvit.InputError, match="Choose an empty folder"):
        fpvit.prepare(few, source)


@pytest.mark.parametrize("step", ["sha256_of", "write_document"])
def test_a_stop_while_publishing_to_a_bucket_loses_nothing(
    step, few, bucket, stopped_in, monkeypatch
):
    with stopped_in(step):
        fpvit.prepare(few, bucket, canvas=SMALL_CANVAS)
    with pytest.raises(fpvit.InputError, match="is unfinished"):
        Dataset(bucket)
    monkeypatch.setattr("fpvit.front_ends.sources.load_print", None)
    fpvit.prepare(few, bucket, canvas=SMALL_CANVAS)
    assert len(Dataset(on_disk(bucket)).read(range(4))) == 4


@pytest.mark.parametrize("kind", ["folder", "manifest"])
def test_requests_for_a_listing_and_its_digest_do_not_grow_with_it(kind, bucket):
    def list_all(count):
        names = [f"{finger}/1" for finger in range(count)]
        touch(on_disk(bucket), *(f"{top}/{n}.{top}" for n in names for top in ("png", "xyt")))
        rows = [f"png/{name}.png,{name},xyt/{name}.xyt" for name in names]
        on_disk(f"{bucket}/list.csv").write_text("\n".join(["path,finger,minutiae", *rows]))
        own = f"{bucket}/xyt" if kind == "folder" else None
        options = fpvit.ListingOptions(minutiae=own, minutiae_format="xyt")
        REQUESTS.clear()
        listing = list_prints(f"{bucket}/png" if own else f"{bucket}/list.csv", options)
        digest = input_digest(listing.entries, SMALL_CANVAS, Stamps(listing))
        assert len(listing.entries) == count
        return dict(REQUESTS), digest

    any_path(bucket)  # The first use of a bucket checks it.
    (few_requests, _), (requests, digest) = list_all(3), list_all(60)
    assert requests == few_requests
    assert requests["list"] <= 3
    for file in ("png/7/1.png", "xyt/7/1.xyt"):
        on_disk(f"{bucket}/{file}").write_text("changed")
        before, digest = digest, list_all(60)[1]
        assert digest != before


def test_a_bucket_is_walked_as_a_disk_is(bucket, monkeypatch):
    names = ["z.png", "a/z.png", "a/b/c.png", "a-b/c.png", "a/.hidden.png", "__MACOSX/a.png"]
    folder = touch(on_disk(f"{bucket}/set"), *names, ".git/a.png", "../set2/a.png")
    find = FakeBuckets.find

    def with_a_folder_marker(self, path, **options):
        found = find(self, path, **options)
        return found | {f"{path}/a/": next(iter(found.values()))}

    assert len(list(walk(any_path(bucket)))) == 5
    monkeypatch.setattr(FakeBuckets, "find", with_a_folder_marker)
    assert list(walk(any_path(f"{bucket}/set"))) == list(walk(folder))


def test_manifests_and_errata_in_a_bucket(bucket, tmp_path):
    def listed(manifest, *paths, errata=None):
        place = on_disk(manifest) if str(manifest).startswith("gs:") else manifest
        place.parent.mkdir(exist_ok=True)
        place.write_text("\r\n".join(["\ufeffpath,finger", *(f"{path},f" for path in paths)]))
        entries = list_prints(manifest, fpvit.ListingOptions(errata=errata)).entries
        return {entry.label.name: entry.source.path for entry in entries}

    a, b, manifest = f"{bucket}/set/a.png", f"{bucket}/other/b.png", f"{bucket}/set/list.csv"
    assert listed(manifest, "./a.png") == listed(manifest, a) == {"a": a}
    assert listed(manifest, "a.png", "../other/b.png") == {"set/a": a, "other/b": b}
    assert listed(tmp_path / "list.csv", a, b) == {"set/a": a, "other/b": b}
    assert listed(manifest, tmp_path / "c.png") == {"c": str(tmp_path / "c.png")}
    on_disk(f"{bucket}/errata.csv").write_text("name,finger\nb,exclude")
    assert listed(manifest, a, b, errata=f"{bucket}/errata.csv") == {"set/a": a}
    with pytest.raises(fpvit.InputError, match=f"{bucket}/absent.csv: no such file"):
        list(read_table(any_path(f"{bucket}/absent.csv"), ["score"]))


def test_a_folder_named_after_an_fvc_set_gives_its_resolution(bucket):
    touch(on_disk(bucket), "FVC2002_DB2_B/101_1.tif")
    (entry,) = list_prints(f"{bucket}/FVC2002_DB2_B", fpvit.ListingOptions()).entries
    assert entry.source.ppi == 569


@pytest.mark.parametrize("format_name", ["xyt", "iso"])
def test_images_and_minutiae_are_read_and_written_in_a_bucket(format_name, few, bucket, tmp_path):
    def canvas(prints, minutiae, **options):
        (outcome,) = make_canvases(
            find_sources(prints, options | {"minutiae": minutiae}), SMALL_CANVAS
        )
        return outcome.product.image, outcome.product.map

    image = f"{upload(few, f'{bucket}/few')}/000001_1.png"
    (file,) = fpvit.write_minutiae(image, f"{bucket}/own", format=format_name).values()
    fpvit.write_minutiae(few / "000001_1.png", tmp_path / "own", format=format_name)
    named = {"minutiae_format": format_name}
    expected = canvas(few / "000001_1.png", tmp_path / "own", **named)
    np.testing.assert_equal(canvas(any_path(image), f"{bucket}/own", **named), expected)
    given = fpvit.Fingerprint(image, minutiae=file, **named)
    np.testing.assert_equal(canvas(given, None), expected)
    assert [s.name for s in find_sources(f"{bucket}/few")] == [s.name for s in find_sources(few)]
    on_disk(f"{bucket}/few/{file.name}").write_text("the user's")
    with pytest.raises(fpvit.InputError, match="did not make it from the same input"):
        fpvit.write_minutiae(image, f"{bucket}/few", format=format_name)


@pytest.mark.parametrize("request_name", ["info", "cat_file"])
@pytest.mark.parametrize("suffix", [".png", ".xyt"])
def test_a_failed_request_is_tried_again(request_name, suffix, few, bucket, tmp_path, monkeypatch):
    def fail(self, path, **options):
        if path.endswith(suffix):
            raise RuntimeError("503")  # gcsfs's errors have no errno, and many are no OSError.
        return real(self, path, **options)

    for image in few.glob("*.png"):
        image.with_suffix(".xyt").write_text("180 200 45 90\n170 220 0 50\n200 190 0 50\n")
    source = upload(few, f"{bucket}/few")
    options = fpvit.ListingOptions(minutiae=source, minutiae_format="xyt")
    real = getattr(FakeBuckets, request_name)
    with monkeypatch.context() as patch:
        patch.setattr(FakeBuckets, request_name, fail)
        with pytest.raises(fpvit.InputError, match="RuntimeError: 503"):
            fpvit.prepare(source, tmp_path / "out", options=options)
    assert len(fpvit.prepare(source, tmp_path / "out", options=options)) == 4
