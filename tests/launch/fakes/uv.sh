# A uv that downloads nothing, and refuses other flags than these. It makes `fpvit` run $FAKES/job.
set -e
install="--quiet pip install --python=.fpvit/venv --reinstall-package=fpvit"
case "$*" in
"--quiet venv --no-project --clear --managed-python --python="*" .fpvit/venv")
    mkdir -p .fpvit/venv/bin
    printf %s "${6#*=}" > python
    ;;
"$install "*broken*)
    echo "No solution found when resolving dependencies" >&2
    exit 1
    ;;
"$install --no-deps "*)  # The package behind a URL has constraints if the test made some.
    site=.fpvit/venv/lib/python$(< python)/site-packages/fpvit
    [ ! -e "$FAKES/constraints.txt" ] || { mkdir -p "$site" && cp "$FAKES/constraints.txt" "$site"; }
    ;;
"$install --constraint="*)
    printf %s "${*:7}" > installed
    cp "${6#*=}" constrained
    [[ "$7" != ./* ]] || [ -f "${7%\[tpu]}" ]
    [ ! -e "$FAKES/unpack" ] || python3 -m zipfile -e "${7%\[tpu]}" site
    cp "$FAKES/bin/fpvit" .fpvit/venv/bin
    ;;
*) exit 2 ;;
esac
