import pydoc

import pytest

import fpvit

PRINT_OPTIONS = ["ppi", "minutiae", "minutiae_format"]
SCORING_OPTIONS = ["rerank", "minutiae_only"]
TAKERS = {
    **dict.fromkeys(
        ["compare", "score", "Embedder.compare", "Embedder.score"], PRINT_OPTIONS + SCORING_OPTIONS
    ),
    **dict.fromkeys(["embed", "explain", "write_minutiae", "Preprocessor.__call__"], PRINT_OPTIONS),
    **dict.fromkeys(["Embedder.__call__", "Embedder.embed", "Embedder.stream"], PRINT_OPTIONS),
    **dict.fromkeys(["Gallery.enroll", "Gallery.search"], PRINT_OPTIONS),
    "evaluate": SCORING_OPTIONS,
}


@pytest.mark.parametrize("name", TAKERS)
def test_shared_keywords_show_in_help_and_others_are_refused(name):
    function = pydoc.locate(f"fpvit.{name}")
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    signature, _, documented = text.partition("Keyword Args:")
    for option in TAKERS[name]:
        assert f" {option}: " in signature and f" {option}: " in documented
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'dpi'"):
        function(dpi=500)


def test_a_call_that_does_not_score_refuses_the_scoring_keywords():
    with pytest.raises(TypeError, match="rerank"):
        fpvit.embed("a.png", rerank=True)
