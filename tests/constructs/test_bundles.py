"""Which files go into the asset of a Lambda function or of a node."""

import pytest

from gpuyard_constructs._bundles import imported_files


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    "statement",
    [
        "from app.parts.needed import VALUE",
        "from app.parts import needed",
        "from app.parts import (\n    needed as other,  # not unused\n)",
        "import app.parts.needed",
        "import os, app.parts.needed as other",
        "from .parts import needed",
        "from .parts.needed import VALUE",
        "def later():\n    from app.parts.needed import VALUE",
        "try:\n    import app.parts.needed\nexcept ImportError:\n    pass",
    ],
)
def test_every_form_of_import_is_followed_and_nothing_else_is_taken(tmp_path, statement):
    write_files(
        tmp_path,
        {
            "app/__init__.py": "",
            "app/main.py": f'"""\nfrom app.parts import unused\n"""\nimport sys\nimport library\n{statement}\n',
            "app/indirect.py": "",
            "app/parts/__init__.py": "",
            "app/parts/needed.py": "from .. import indirect\nVALUE = 1\n",
            "app/parts/unused.py": "",
            "library/__init__.py": "",
        },
    )
    found = [file.relative_to(tmp_path).as_posix() for file in imported_files("app.main", tmp_path)]
    assert found == [
        "app/__init__.py",
        "app/indirect.py",
        "app/main.py",
        "app/parts/__init__.py",
        "app/parts/needed.py",
    ]


def test_a_module_that_does_not_exist_is_an_error_and_not_an_empty_asset(tmp_path):
    write_files(tmp_path, {"app/__init__.py": ""})
    with pytest.raises(ImportError, match=r"app\.misspelt"):
        imported_files("app.misspelt", tmp_path)
