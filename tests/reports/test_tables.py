from fpvit.evaluation.tables import Table

TABLE = Table("A & B", [["Name", "TAR"], ["[a_b](c)|<i>\n\\input{x} 5% $#", "1 ± 2"]], "In %.")


def test_names_stay_text_in_markdown():
    assert TABLE.markdown().splitlines()[2:5] == [
        "| Name | TAR |",
        "|---|--:|",
        r"| \[a\_b\](c)\|\<i\> \\input{x} 5% \$# | 1 ± 2 |",
    ]


def test_names_stay_text_in_latex():
    lines = TABLE.latex().splitlines()
    assert r"\caption{A \& B. In \%.}" in lines
    assert (
        r"{[}a\_b](c)\textbar{}\textless{}i\textgreater{} \textbackslash{}input\{x\} 5\% \$\# "
        r"& 1 $\pm$ 2 \\"
    ) in lines
