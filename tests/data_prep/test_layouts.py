import gzip
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from fake_buckets import on_disk

import fpvit
from fpvit import InputError
from fpvit.data.records import Label
from fpvit.data_prep.layouts import Entry, Listing, ListingOptions, canvas_for, list_prints
from fpvit.front_ends.sources import Source, scan_of
from tests.support import SMALL_CANVAS, touch

SD302 = [
    "sd302a/images/challengers/A/roll/png/00002303_A_roll_01.png",
    "sd302a/images/challengers/A/roll/checksum_A_roll_png.csv",
    "sd302b/images/baseline/U/1000/roll/png/00002303_U_1000_roll_01.png",
    "sd302b/images/baseline/U/500/roll/png/00002303_U_500_roll_01.png",
    "sd302b/images/baseline/V/1000/roll/png/00002304_V_1000_roll_10.png",
    "sd302b/images/baseline/R/500/slap/png/00002303_R_500_slap_13.png",
    "sd302b/images/baseline/R/500/slap-segmented/png/00002303_R_500_slap_02.png",
    "sd302d/images/auxiliary/flat/K/500/plain/png/00002303_K_500_plain_11.png",
    "sd302d/images/auxiliary/flat/K/500/plain/png/00002303_K_500_plain_12.PNG",
    "sd302c/images/auxiliary/palm/J/500/palm/png/00002303_J_500_palm_22.png",
]


def listed(source, **options):
    return list_prints(source, ListingOptions(**options))


def labels(listing):
    return {
        entry.label.name.rpartition("/")[2]: (
            entry.label.finger,
            entry.label.subject,
            entry.label.sensor,
            entry.source.ppi,
        )
        for entry in listing.entries
    }


def fingers(listing):
    return [entry.label.finger for entry in listing.entries]


def test_sd302(tmp_path):
    listing = listed(touch(tmp_path, *SD302))
    assert labels(listing) == {
        "00002303_A_roll_01": ("00002303_01", "00002303", "A", None),
        "00002303_U_500_roll_01": ("00002303_01", "00002303", "U", 500),
        "00002304_V_1000_roll_10": ("00002304_10", "00002304", "V", 1000),
        "00002303_R_500_slap_02": ("00002303_02", "00002303", "R", 500),
        "00002303_K_500_plain_11": ("00002303_01", "00002303", "K", 500),
        "00002303_K_500_plain_12": ("00002303_06", "00002303", "K", 500),
    }
    assert sorted(listing.skipped) == sorted(SD302[index] for index in (1, 2, 5, 9))


def test_real_sd302_names(real_data, tmp_path):
    listing = listed(touch(tmp_path, *(real_data / "formats/sd302_names.txt").read_text().split()))
    assert (len(listing.entries), len(listing.skipped), len(set(fingers(listing)))) == (23, 352, 13)


def test_sd300(tmp_path):
    captures = [("roll", "01"), ("roll", "02"), ("plain", "11"), ("plain", "02"), ("plain", "13")]
    names = (
        f"images/{ppi}/png/{kind}/00001000_{kind}_{ppi}_{code}.png"
        for ppi in (1000, 500)
        for kind, code in captures
    )
    assert labels(listed(touch(tmp_path, *names))) == {
        "00001000_roll_500_01": ("00001000_01", "00001000", "roll", 500),
        "00001000_roll_500_02": ("00001000_02", "00001000", "roll", 500),
        "00001000_plain_500_11": ("00001000_01", "00001000", "plain", 500),
        "00001000_plain_500_02": ("00001000_02", "00001000", "plain", 500),
    }
    assert {entry.source.ppi for entry in listed(tmp_path / "images/1000").entries} == {1000}


@pytest.mark.parametrize("folders", [("figs_0/", "figs_1/"), ("", "")])
def test_sd4(folders, tmp_path):
    stems = f"{folders[0]}#0001_01", f"{folders[0]}#0002_05", f"{folders[1]}#0251_01"
    files = (f"{stem}.{suffix}" for stem in stems for suffix in ("png", "txt"))
    listing = listed(touch(tmp_path, *(f.replace("#", card) for f in files for card in "fs")))
    assert {name: label[0] for name, label in labels(listing).items()} == {
        f"{card}{stem}": stem[:4] for card in "fs" for stem in ("0001_01", "0002_05", "0251_01")
    }
    assert canvas_for(listing, {}).window_px == 512 and not listing.skipped


@pytest.mark.parametrize("letters", ["s", "fs"])
def test_impressions_that_are_named_much_as_in_sd4(letters, tmp_path):
    touch(tmp_path, *(f"{a}000{b}_0{c}.png" for a in letters for b in "12" for c in "12"))
    assert listed(tmp_path).layout == "fvc"


def test_socofing_with_a_second_copy_of_its_tree(tmp_path, caplog):
    kinds = "Real/#", "Altered/Altered-Easy/#_CR", "Altered/Altered-Hard/#_CR", "Altered/x/#_Zcut"
    stems = "1__M_Left_index_finger", "1__M_Right_index_finger", "11__F_Left_index_finger"
    names = [f"SOCOFing/{kind.replace('#', stem)}.BMP" for kind in kinds for stem in stems]
    listing = listed(touch(tmp_path, *names, *(f"socofing/{name}" for name in names)))
    assert Counter((e.label.finger, e.label.subject, e.source.ppi) for e in listing.entries) == {
        ("1_left_index", "1", 200): 4,
        ("1_right_index", "1", 200): 4,
        ("11_left_index", "11", 200): 4,
    }
    assert "edited copies" in caplog.text


def zip_of(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_a_zip_file_lists_as_its_folder(tmp_path):
    sets = "FVC2002/Dbs/Db2_a", "FVC2002/Dbs/Db1_b", "FVC2004/Dbs/DB3_A"
    names = [f"top/{s}/{f}_{i}.tif" for s in sets for f in (1, 2) for i in (1, 2)]
    names += [f"top/FVC2002/Doc/{word}_{i}.png" for word in ("fig", "eer") for i in (1, 2)]
    names += ["top/FVC2002/Src/a.exe", "top/logo.gif", "__MACOSX/top/._1_1.tif"]
    folder = listed(touch(tmp_path / "folder", *names))
    zipped = listed(zip_of(tmp_path / "all.ZIP", {"top/": ""} | {name: name for name in names}))
    assert [entry.label for entry in zipped.entries] == [entry.label for entry in folder.entries]
    assert zipped.skipped == folder.skipped and len(zipped.skipped) == 6
    assert "does not read (.gif)" in zipped.skipped["top/logo.gif"]
    assert [entry.source.ppi for entry in zipped.entries] == [500] * 4 + [569] * 4 + [512] * 4
    assert [entry.source.file.decode() for entry in zipped.entries] == sorted(names[:12])


def test_shards_of_a_zip_file_are_those_of_its_folder(prints, tmp_path, bucket):
    files = {file.name: file.read_bytes() for file in sorted(prints.glob("*.png"))[:3]}
    archive = zip_of(on_disk(bucket) / "a.zip", files)
    shutil.unpack_archive(archive, tmp_path / "folder")
    made = [
        fpvit.prepare(source, tmp_path / str(number), canvas=SMALL_CANVAS, workers=1)
        for number, source in enumerate([tmp_path / "folder", archive, f"{bucket}/a.zip"])
    ]
    assert len(made[0]) == 3 and len({shards.identity for shards in made}) == 1
    zip_of(archive, dict(zip(files, reversed(files.values()), strict=True)))
    with pytest.raises(InputError, match="shards of other images"):
        fpvit.prepare(archive, tmp_path / "1", canvas=SMALL_CANVAS, workers=1)


def test_archives_that_cannot_be_read(tmp_path):
    whole = zip_of(tmp_path / "a.zip", {"1_1.png": "print " * 50}).read_bytes()
    for name, content, message in [
        ("cut.zip", whole[:-9], "cut short"),
        ("a.tar.gz", gzip.compress(whole), "a compressed archive"),
        ("b.zip", zip_of(tmp_path / "b", {"a/../1_1.png": ""}).read_bytes(), "odd path"),
        ("c.zip", zip_of(tmp_path / "c", {"a.an2": ""}).read_bytes(), "unpack it first"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=message):
            listed(tmp_path / name)
    (tmp_path / "a.zip").write_bytes(whole[:40] + b"\xff" + whole[41:])
    with pytest.raises(InputError, match="zip file is damaged"):
        scan_of(listed(tmp_path / "a.zip").entries[0].source)


def test_errata(tmp_path):
    root, errata = touch(tmp_path / "set", *SD302), tmp_path / "errata.csv"
    errata.write_text(
        "Name;Finger\n00002303_K_500_plain_11.png;00002303_06\n00002303_K_500_plain_12;00002303_01\n"
        "00002303_A_roll_01;EXCLUDE\n00002303_R_500_slap_02;00002304_10\n"
    )
    found = labels(listed(root, errata=errata))
    assert "00002303_A_roll_01" not in found
    assert found["00002303_K_500_plain_11"][0] == "00002303_06"
    assert found["00002303_K_500_plain_12"][0] == "00002303_01"
    assert found["00002303_R_500_slap_02"][:2] == ("00002304_10", "00002304")
    errata.write_text("name,finger\n00002303_U_1000_roll_01.png,00002303_06\n")
    assert labels(listed(root, errata=errata))["00002303_U_500_roll_01"][0] == "00002303_06"
    for row, message in (
        ("nobody,exclude", "no image named"),
        ("00002303_A_roll_01,6", "no finger '6'"),
    ):
        errata.write_text(f"name,finger\n{row}\n")
        with pytest.raises(InputError, match=f"line 2: the data has {message}"):
            listed(root, errata=errata)


def test_fvc_sets_under_one_root(tmp_path):
    sets = ("FVC2000_DB1_B", "FVC2000_DB2_B", "FVC2002/Dbs/Db1_b", "FVC2002_DB2_B")
    touch(tmp_path, *(f"{s}/{f}_{i}.tif" for s in sets for f in (101, 102) for i in (1, 2)))
    listing = listed(tmp_path)
    assert listing.layout == "fvc"
    assert len(set(fingers(listing))) == 6
    assert fingers(listing)[:4] == fingers(listing)[4:8]
    assert [entry.source.ppi for entry in listing.entries[::4]] == [500, 500, 500, 569]
    assert listed(tmp_path / sets[3]).entries[0].source.ppi == 569
    assert listed(tmp_path / sets[3], ppi=600).entries[0].source.ppi == 600


def test_subject_position_impression(tmp_path):
    listing = listed(touch(tmp_path, "001_02_1.png", "left_thumb_1.png", "logo.png", "Thumbs.db"))
    assert labels(listing) == {
        "001_02_1": ("001_02", "001", "", None),
        "left_thumb_1": ("left_thumb", "left_thumb", "", None),
    }
    assert set(listing.skipped) == {"logo.png", "Thumbs.db"}


@pytest.mark.parametrize(
    "files", [("1.png", "2.png"), ("scan_1.png", "scan_2.png"), ("a_1.bmp", "b_1.bmp")]
)
@pytest.mark.parametrize("layout", [None, "PrintsGAN"])
def test_a_folder_for_each_finger(files, layout, tmp_path):
    touch(tmp_path, *(f"{folder}/{file}" for folder in ("ann/thumb", "bo/thumb") for file in files))
    assert fingers(listed(tmp_path, layout=layout)) == ["ann/thumb"] * 2 + ["bo/thumb"] * 2


def test_an_ambiguous_tree_is_not_guessed(tmp_path):
    touch(tmp_path, *(f"{a}/{b}_{c}.png" for a in "xy" for b in "pq" for c in "12"))
    with pytest.raises(InputError, match="one finger or several"):
        listed(tmp_path)
    assert len(set(fingers(listed(tmp_path, layout="fvc")))) == 4
    assert len(set(fingers(listed(tmp_path, layout="folders")))) == 2


@pytest.mark.parametrize(("stems", "second"), [("12", 2), ("12", 1), ("ab", 2)])
def test_a_folder_for_each_session_is_not_taken_for_a_finger(stems, second, tmp_path):
    touch(tmp_path, *(f for s in stems for f in (f"enrol/{s}_1.tif", f"probe/{s}_{second}.tif")))
    with pytest.raises(InputError, match="one finger or several") as error:
        listed(tmp_path)
    assert fingers(listed(tmp_path, pattern=str(error.value).split("'")[-2])) == [*stems, *stems]


def test_a_folder_that_only_mentions_fvc_sets_no_resolution(tmp_path):
    root = touch(tmp_path / "fvc2002_db2_experiments/my_scanner", "a_1.png")
    assert listed(root).entries[0].source.ppi is None


def test_a_manifest_of_images_elsewhere_with_a_misnamed_column(tmp_path, caplog):
    manifest = touch(tmp_path, "lists/m.csv") / "lists/m.csv"
    manifest.write_text(f"path,finger,dpi\n{tmp_path}/in/a.png,1,1000\n../in/x/b.png,1,1000\n")
    assert [entry.label.name for entry in listed(manifest).entries] == ["a", "x/b"]
    assert "ignored the column(s) dpi" in caplog.text


def test_the_users_own_pattern(tmp_path):
    touch(tmp_path, "7-L1-a.png", "8-L1-b.png", "other.png")
    listing = listed(tmp_path, pattern=r"(?P<subject>\d+)-(?P<finger>[LR]\d)-(?P<sensor>.)")
    assert labels(listing) == {
        "7-L1-a": ("7/L1", "7", "a", None),
        "8-L1-b": ("8/L1", "8", "b", None),
    }
    assert list(listing.skipped) == ["other.png"]


def test_a_manifest_as_a_spreadsheet_saves_it(tmp_path):
    text = (
        "\ufeffOur prints;;;\r\n;;;\r\nPath;Subject;FINGER;ppi;Sensor;Notes\r\n"
        'day 1\\a.png;ann;1;569,5;"K;2";x\r\n;;;\r\n b.tif ;bo;1;;\r\n'
    )
    (tmp_path / "list.csv").write_text(text, "utf-8", newline="")
    listing = listed(tmp_path / "list.csv")
    assert labels(listing) == {"a": ("ann/1", "ann", "K;2", 569.5), "b": ("bo/1", "bo", "", None)}
    assert listing.entries[1].source.path == str(tmp_path / "day 1/a.png")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,finger\na.png,1", "names the columns path, finger"),
        ("path,finger\n", "Found no labelled prints"),
        ("path,finger\na.png,", "line 2: the 'finger' cell is empty"),
        ("path,finger\na.png,1\n./a.png,2", "lists a twice"),
        ("path,finger,ppi\na.png,1,72", "line 2: ppi '72'"),
        ("path,finger,subject\na.png,1,ann\nb.png,1,", "line 3: finger '1' has a subject on some"),
        ("path,finger,minutiae\na.png,1,a.xyt", "--minutiae-format"),
    ],
)
def test_bad_manifests(text, message, tmp_path):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        listed(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ((), {}, r"(?s)Found no labelled prints.*sd302: SUBJECT_DEVICE.*fvc: FINGER_IMPRESSION"),
        (("1_1.png",), {"layout": "sd302"}, r"(?s)SUBJECT_DEVICE.*such as 1_1.png"),
        (("1_1.png", "1_1.tif"), {}, "both be named '1_1'"),
        (("1_1.png",), {"layout": "folder"}, "Did you mean 'folders'"),
        (("1_1.png",), {"pattern": "("}, "not a regular expression"),
        (("1_1.png",), {"pattern": "(.)"}, "needs a group"),
        (("1_1.png",), {"minutiae_format": "xyt"}, "needs --minutiae"),
    ],
)
def test_bad_folders(files, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        listed(touch(tmp_path, *files), **options)


def test_a_kind_of_space_makes_no_other_finger(tmp_path):
    manifest = touch(tmp_path, "a.png", "b.png") / "list.csv"
    manifest.write_text("path,finger\na.png,left thumb\nb.png,left\xa0 thumb\n", encoding="utf-8")
    entries = list_prints(manifest, ListingOptions()).entries
    assert [entry.label.finger for entry in entries] == ["left thumb"] * 2


@pytest.mark.parametrize(
    ("names", "window_px"),
    [
        (["00002302_U_500_roll_02.png", "00002302_K_500_plain_02.png"], 512),
        (["00002302_K_500_plain_02.png"], 448),
        (["ann/Rolled-1.png", "ann/flat.png"], 512),
        (["enroll/1.png", "carroll/1.png", "roller/1.png"], 448),
        (["ann/roll.png", *(f"bob/{index}.png" for index in range(20))], 448),
    ],
)
def test_names_tell_of_rolled_prints(tmp_path, names, window_px):
    listing = list_prints(touch(tmp_path / "set", *names), ListingOptions())
    assert canvas_for(listing, {}) == fpvit.CanvasSettings(window_px=window_px, front_end=2)
    assert canvas_for(listing, {"window_px": "300"}).window_px == 300


@pytest.mark.parametrize(
    ("parts", "window_px"), [(["right-thumb", "plain-right-thumb"], 512), (["right-thumb"], 448)]
)
def test_a_card_with_plain_prints_has_rolled_ones_in_the_other_positions(parts, window_px):
    entries = [Entry(Source(one, "a.an2", part=one), Label(one, "a", "a", "")) for one in parts]
    assert canvas_for(Listing("records", Path("cards"), entries), {}).window_px == window_px


def test_numbered_cards_are_not_taken_for_one_person(tmp_path):
    for name in ("card_001.an2", "card_002.an2"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="of one person or of one person each"):
        listed(tmp_path)
