"""The project as a whole: its structure and its documents."""

import ast
import re

import nbclient
import nbformat
import pytest
import tiny
import transformers
from helpers import GRANITE, ROOT, python

import moezoo
from moezoo.models.family import FAMILIES

PARTS = "errors kernels formats ops layers models loaders engine parallel text hf harness server cli".split()  # noqa: SIM905
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", PARTS[1:])
def test_imports_run_one_way_and_the_models_are_ours(part):
    modules = {module for path in (ROOT / "moezoo" / part).rglob("*.py") for module in imported_modules(path)}
    used = {module.split(".")[1] for module in modules if module.startswith("moezoo.")} - {"__version__"}
    assert modules and used <= set(PARTS[: PARTS.index(part) + 1])
    assert not [module for module in modules if re.match(r"transformers\.models\.(?!auto)", module)]


def names_in_code(source):
    """Identifiers, imported modules and strings. Docstrings and help texts may give a model as an example."""
    nodes = list(ast.walk(ast.parse(source)))
    prose = [node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)]
    prose += [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "help"]
    exempt = {part for node in prose for part in ast.walk(node)}
    return [value for node in nodes if node not in exempt for _, value in ast.iter_fields(node) if type(value) is str]


def families_named(source):
    """By the stem of a model type, a GGUF architecture or a module: "glm", "gptoss", "granite" and so on."""
    built_in = [family for family in FAMILIES.values() if str(family.build.__module__).startswith("moezoo.")]
    names = [name for family in built_in for name in (family.model_type, *getattr(family.gguf, "architectures", ()))]
    stems = {re.sub(r"(moe|h?\d).*", "", re.sub("[-_]", "", name)) for name in names}
    found = (name.replace("llama.cpp", "") for name in names_in_code(source))  # the program, not the architecture
    return [name for name in found if any(stem in re.sub("[-_]", "", name.lower()) for stem in stems)]


@pytest.mark.parametrize(
    "code",
    [
        "from moezoo.models import gpt_oss",
        "from moezoo.models.glm import sources",
        "if kind == 'deepseek2': pass",
        "def is_granite(): pass",
        "raise ValueError(f'Falcon-H1 has {count}')",
        "config.Glm5Next",
    ],
)
def test_a_familys_name_is_noticed_in_code_but_not_in_prose(code):
    assert families_named(code)
    assert not families_named(f"{code!r}\nOption(help={code!r})  # {code}")


def test_no_code_outside_models_names_a_family():
    package = ROOT / "moezoo"
    paths = [path for path in package.rglob("*.py") if not path.is_relative_to(package / "models")]
    paths = [path for path in paths if not path.is_relative_to(package / "text/dialects")]  # named for their syntax
    assert len(paths) > 100
    assert {str(path): named for path in paths if (named := families_named(path.read_text()))} == {}


def test_every_part_has_its_place_in_that_order():
    found = {path.stem for path in (ROOT / "moezoo").iterdir() if path.suffix == ".py" or any(path.rglob("*.py"))}
    assert found == {*PARTS, "__init__", "__main__"}


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/]+\.(?:py|pyx|pxi|h|c))`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 20 and [name for name in names if not (ROOT / "moezoo" / name).exists()] == []


def test_the_public_names_are_documented():
    page = (ROOT / "docs/api.md").read_text()
    assert all(f"moezoo.{name}" in page and getattr(moezoo, name) for name in moezoo.__all__)
    assert all((ROOT / f"docs/families/{family}.md").exists() for family in tiny.FAMILIES)


def test_links_between_the_pages_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []


def with_tiny_models(code, checkpoint):
    stand_ins = {GRANITE: checkpoint("granitemoe"), "zai-org/GLM-4.7-Flash": checkpoint("glm4_moe_lite", mtp=True)}
    for name, folder in stand_ins.items():
        code = code.replace(name, str(folder))
    return code.replace('"cuda"', '"cpu"')


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_python_in_the_docs_runs(page, checkpoint, tmp_path, monkeypatch, capsys):
    """The guide to adding a family registers one from outside the package, and asserts that it verifies."""
    monkeypatch.chdir(tmp_path)
    families, scope = dict(FAMILIES), {}
    try:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(with_tiny_models(block, checkpoint), scope)
    finally:
        FAMILIES.clear()
        FAMILIES.update(families)
    assert capsys.readouterr().out


@pytest.mark.extended
@pytest.mark.parametrize("trained", [False, True], ids=["tiny", "granite"])
def test_the_notebooks_run(checkpoint, tmp_path, trained):
    """One after the other in one kernel, which saves importing torch each time."""
    cells = []
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        text = path.read_text() if trained else with_tiny_models(path.read_text(), checkpoint)
        cells += [nbformat.v4.new_code_cell("%reset -f"), *nbformat.reads(text, 4).cells]
    for number, cell in enumerate(cells):
        cell.id = str(number)
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in data for data in shown) >= 3
    assert ["passed" in data["text/html"] for data in shown if "near ties" in data.get("text/html", "")] == [
        True,
        False,
    ]
    texts = "".join(data.get("text/plain", "") for data in shown)
    assert not trained or ("garage.heating(on)" in texts and "nursery.music(off)" in texts)


@pytest.mark.extended
def test_the_oldest_transformers_that_we_allow(tmp_path):
    """`generate` calls some of its private methods. The other tests run on the newest that we allow."""
    oldest, limit = re.search(r'"transformers>=([\d.]+),<5\.(\d+)"', (ROOT / "pyproject.toml").read_text()).groups()
    assert transformers.__version__.startswith(f"5.{int(limit) - 1}.")
    assert python("-m", "pip", "install", "--no-deps", "--target", tmp_path, f"transformers=={oldest}").returncode == 0
    older = dict(cwd=ROOT, env=dict(PYTHONPATH=str(tmp_path)))
    assert python("-c", "import transformers; print(transformers.__version__)", **older).stdout.startswith(oldest)
    files = [f"tests/hf/test_{name}.py" for name in ("generate", "drop_in", "training")]
    result = python("-m", "pytest", "-q", "-n", "2", *files, **older)
    assert result.returncode == 0, result.stdout[-3000:]
