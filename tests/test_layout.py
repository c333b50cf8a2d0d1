from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_modules_share_a_name():
    """A command's module in cli, and a preset's in configs, are named after what they stand for."""
    files = [*(ROOT / "fpvit").rglob("*.py"), *(ROOT / "data_prep").glob("*.py")]
    names = Counter(file.name for file in files if file.parent.name != "cli")
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]
