"""Environments as projects declare them, built by the real pip and uv from an index on loopback."""

import hashlib
import importlib.metadata
import shutil
from pathlib import Path

import pytest

from tests.support.builds import Site
from tests.support.packages import Index, commit, make_source, make_wheel, write


@pytest.fixture
def site(tmp_path):
    with Index(tmp_path / "index").served() as index:
        yield Site(tmp_path, index)


def project(*dependencies, rest=""):
    return f'[project]\nname = "lab"\nversion = "1"\ndependencies = {list(dependencies)}\n{rest}'


def declare(site, kind, *dependencies):
    """Declares dependencies for pip or for uv, with or without a lock."""
    if kind == "requirements":
        return write(site.code / "requirements.txt", "\n".join(dependencies))
    settings = "" if kind == "project" else f'[[tool.uv.index]]\nurl = "{site.index.url}"\ndefault = true\n'
    write(site.code / "pyproject.toml", project(*dependencies, rest=settings))
    return site.lock() if kind == "lock" else None


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.full) for each in values]


@pytest.mark.parametrize("kind", ["requirements", "lock", *slow("project", "uv-project")])
def test_a_later_node_gets_the_first_nodes_versions_and_builds_nothing(site, kind):
    site.index.wheel("below", "1")
    site.index.wheel("plain", "1", ["below"])
    site.index.source("compiled", "1")
    by_address = site.index.wheel("addressed", "1")
    repository = site.folder / "repository"
    address = commit(make_source(repository, "cloned", "1", requires=["plain", f"addressed @ {by_address}"]))
    declare(site, kind, "compiled", f"cloned @ {address}")
    first = site.build()
    for name in ("below", "plain", "compiled"):
        site.index.wheel(name, "2")
    commit(make_source(repository, "cloned", "2"))
    later = site.build("later", after=first)
    names = ("below", "plain", "compiled", "cloned", "addressed")
    assert first.versions(*names) == later.versions(*names) == ["1"] * 5
    assert sorted(site.builds) == ["cloned", "compiled"]


@pytest.mark.parametrize("kind", ["uv-project", *slow("requirements", "project")])
def test_the_images_packages_are_used_where_they_fit_and_left_untouched_where_not(site, kind):
    site.add_to_image("old", "1")
    site.index.wheel("old", "2")
    site.index.wheel("torch", "3")
    site.index.wheel("trainer", "1", ["torch", "old>=2"])
    declare(site, kind, "trainer")
    built = site.build()
    assert built.versions("torch", "old") == ["2+cpu", "2"]
    assert (site.image_packages / "old.py").read_text() == "version = '1'"
    assert not list(Path(built.plan.environment).glob("lib/*/site-packages/torch*"))


def test_a_lock_gets_exactly_its_versions_and_the_images_only_if_they_are_the_same(site):
    site.add_to_image("same", "1")
    site.index.wheel("same", "1")
    site.index.wheel("torch", "1")
    site.index.wheel("optional", "1")
    write(site.code / "pyproject.toml", project("same", "torch", rest='optional-dependencies = {more = ["optional"]}'))
    site.lock()
    site.index.wheel("torch", "3")
    shutil.rmtree(site.index.folder / "same")
    command = ["uv", "run", "--extra", "more", "python"]
    built = site.build(command=command, env={"UV_DEFAULT_INDEX": site.index.url})
    assert built.versions("same", "torch", "optional", python=command) == ["1", "1", "1"]
    assert (built.folder / "code/.venv").readlink() == Path(built.plan.environment)


def test_a_lock_whose_addresses_cannot_be_reached_is_installed_from_the_mirror(site):
    site.index.wheel("plain", "1")
    write(site.code / "pyproject.toml", project("plain"))
    site.lock()
    lock = site.code / "uv.lock"
    digest = hashlib.sha256(next(site.index.folder.glob("plain/*")).read_bytes()).hexdigest()
    lock.write_text(lock.read_text().replace("/plain/", "/gone/").replace('.whl"', f'.whl", hash = "sha256:{digest}"'))
    with Index(site.folder / "mirror").served() as mirror:
        for version in "12":
            mirror.wheel("plain", version)
        assert site.build(env={"UV_DEFAULT_INDEX": mirror.url}).versions("plain") == ["1"]
        mirror.wheel("plain", "1", files={"plain.py": "version = 'replaced'"})
        assert "Hash mismatch" in site.build("other", env={"UV_DEFAULT_INDEX": mirror.url}, expect=1).output


@pytest.mark.full
def test_a_lock_that_only_the_node_can_find_out_of_date_fails_there(site):
    declare(site, "lock", f"cloned @ {commit(make_source(site.folder / 'one', 'cloned'))}")
    declare(site, "uv-project", f"cloned @ {commit(make_source(site.folder / 'other', 'cloned', '2'))}")
    assert "uv lock" in site.build(expect=1).output


@pytest.mark.parametrize("kind", ["lock", *slow("uv-project", "requirements")])
def test_a_build_that_imports_what_it_does_not_declare_gets_the_jobs_version_and_its_own_tools(site, kind):
    site.add_to_image("tool", "0")
    site.index.wheel("tool", "1")
    site.index.wheel("torch", "1.5")
    site.index.source("kernel", "1", imports="torch", tools=["tool"])
    site.index.source("fused", "1", imports="kernel")
    declare(site, kind, "fused", "kernel", "torch==1.5")
    first, builds = site.build(), site.builds
    assert site.build("later", after=first).versions("kernel", "fused") == ["1.5", "1.5"]
    # uv builds the two side by side, so it may have begun kernel when fused fails for the lack of it.
    interrupted = [] if kind == "requirements" else ["kernel"]
    assert builds in (["kernel", "fused"], [*interrupted, "kernel", "fused"])
    assert site.builds == builds


def test_a_build_that_uv_abandons_does_not_go_on_beside_the_next_one_of_its_package(site):
    begun, outlived = site.folder / "begun", site.folder / "outlived"
    # The first call of this backend is long, and the others wait for it to end. The other package fails meanwhile.
    long_at_first = f"""
import fcntl, time
fcntl.flock(lock := open("{begun}.lock", "a"), fcntl.LOCK_EX)
if not os.path.exists("{begun}"):
    os.mkdir("{begun}")
    time.sleep(120)
    os.mkdir("{outlived}")
"""
    site.index.source("slow", "1", prelude=long_at_first)
    site.index.source("kernel", "1", imports="torch", prelude=f'while not os.path.exists("{begun}"): pass\n')
    declare(site, "uv-project", "slow", "kernel")
    assert site.build(env={"UV_CONCURRENT_BUILDS": "2"}).versions("slow", "kernel") == ["1", "2+cpu"]
    assert not outlived.exists()


@pytest.mark.parametrize("kind", slow("uv-project", "requirements"))
def test_a_build_may_import_the_images_pytorch_and_one_that_cannot_work_names_the_ways_out(site, kind):
    site.index.source("kernel", "1", imports="torch")
    declare(site, kind, "kernel")
    assert site.build().versions("kernel") == ["2+cpu"]
    site.index.source("hopeless", "1", imports="absent")
    declare(site, kind, "hopeless")
    lines = site.build(expect=1).output.splitlines()
    assert "No module named 'absent'" in "\n".join(lines[-25:])
    assert "a built wheel or an --image" in lines[-1]


@pytest.mark.parametrize("kind", ["requirements", *slow("lock", "project", "uv-project")])
def test_an_editable_package_is_the_new_jobs_code_in_a_second_run(site, kind):
    site.index.wheel("plain", "1")
    settings = f'[[tool.uv.index]]\nurl = "{site.index.url}"\ndefault = true\n' if kind != "project" else ""
    make_source(site.code, "lab", requires=["plain"], project=project("plain", rest=settings))
    write(site.code / "src/lab.py")
    if kind == "requirements":
        write(site.code / "requirements.txt", "-e .")
    if kind == "lock":
        site.lock()
    first = site.build()
    shutil.rmtree(site.index.folder / "plain")
    second = site.build()
    assert second.plan.environment == first.plan.environment
    assert second.run("python", "-c", "import lab, plain; print(lab.__file__)") == f"{second.plan.code}/src/lab.py"


@pytest.mark.full
def test_an_editable_git_requirement_stays_at_its_commit(site):
    repository = make_source(site.folder / "repository", "cloned")
    write(repository / "src/cloned.py", "version = 1")
    write(site.code / "requirements.txt", f"-e {commit(repository)}#egg=cloned")
    first = site.build()
    write(repository / "src/cloned.py", "version = 2")
    commit(repository)
    assert site.build("later", after=first).versions("cloned") == ["1"]


def test_uvs_sources_decide_where_a_package_comes_from(site):
    make_source(site.code / "vendor/local", "local", "7")
    with Index(site.folder / "other").served() as other:
        other.wheel("torch", "9")
        sources = '[tool.uv.sources]\nlocal = {path = "vendor/local"}\ntorch = {index = "other"}\n'
        index = f'[[tool.uv.index]]\nname = "other"\nurl = "{other.url}"\nexplicit = true\n'
        write(site.code / "pyproject.toml", project("local", "torch", rest=sources + index))
        first = site.build()
        other.wheel("torch", "10")
        assert site.build("later", after=first).versions("local", "torch") == ["7", "9"]
    assert site.builds == ["local"]


@pytest.mark.full
def test_a_project_that_ran_on_the_image_still_runs_with_no_index_and_no_uv(site):
    (site.folder / "tools/uv").unlink()
    rest = 'requires-python = ">=4"\n[tool.uv]\nprerelease = "allow"\n'
    make_source(site.code, "lab", tools=["unobtainable"], project=project("torch>=2", rest=rest))
    built = site.build()
    assert built.versions("torch") == ["2+cpu"]
    assert "warning: the project's own package cannot be installed" in built.output


def test_a_project_that_needs_another_python_says_so_when_there_is_none(site):
    write(site.code / "pyproject.toml", project("plain", rest='requires-python = ">=3.99"'))
    output = site.build(expect=1).output
    assert "the project needs Python >=3.99" in output
    assert "add an empty requirements.txt" in output


@pytest.mark.full
def test_pip_fetches_the_pinned_uv_from_the_mirror_if_the_image_lacks_it(site):
    real, version = (site.folder / "tools/uv").resolve(), importlib.metadata.version("uv")
    (site.folder / "tools/uv").unlink()
    site.index.wheel("plain", "1")
    declare(site, "uv-project", "plain")
    assert f"pip cannot fetch uv {version}" in site.build(expect=1).output
    for each in (version, "99"):
        site.index.wheel("uv", each, files={f"uv-{each}.data/scripts/uv": f'#!/bin/sh\nexec {real} "$@"'})
    built = site.build()
    assert f"Successfully installed uv-{version}" in built.output
    assert built.versions("plain", python=("uv", "run", "python")) == ["1"]


@pytest.mark.full
def test_a_later_node_obeys_the_files_options_and_hashes_and_no_credentials_are_recorded(site):
    with Index(site.folder / "private").served() as private:
        private.login = b"user:hunter2"
        private.wheel("plain", "1")
        private.source("compiled", "1")
        (site.code / "more/wheels").mkdir(parents=True)
        files = [
            *private.folder.glob("[pc]*/*"),
            site.code / "more/wheels" / make_wheel(site.code / "more/wheels", "near", "1"),
        ]
        lines = [
            f"{each.name.split('-')[0]}==1 \\\n  --hash=sha256:{hashlib.sha256(each.read_bytes()).hexdigest()}"
            for each in files
        ]
        write(site.code / "more/base.txt", "\n".join(["--find-links wheels  # beside this file", *lines]))
        index = private.url.replace("//", "//user:${PASSWORD}@")
        (site.code / "requirements.txt").write_text(f"--index-url {index}\n-r more/base.txt\n", "utf-16")
        first = site.build(secrets={"PASSWORD": "hunter2"})
        later = site.build("later", after=first, secrets={"PASSWORD": "hunter2"})
        assert later.versions("plain", "compiled", "near") == ["1", "1", "1"]
        assert site.builds == ["compiled"]
        assert not [each for each in first.shared.rglob("*.*") if b"hunter2" in each.read_bytes()]
        private.wheel("plain", "1", files={"plain.py": "version = 'replaced'"})
        assert "HASHES" in site.build("last", after=first, secrets={"PASSWORD": "hunter2"}, expect=1).output


def test_setup_runs_in_the_code_folder_and_the_environment_with_the_variables_and_secrets(site):
    write(site.code / "requirements.txt", "not-installed-into-an-image")
    write(site.image / "bin/tool", f"#!{site.image}/bin/python\nimport sys; print(sys.prefix)")
    setup = 'echo "$WORD $TOKEN" > made; tool >> made; echo "$TOKEN"'
    built = site.build(image="mine", setup=setup, env={"WORD": "word"}, secrets={"TOKEN": "hunter2"})
    assert (built.folder / "code/made").read_text().split() == ["word", "hunter2", built.plan.environment]
    assert built.output == "[setup] ***\n"


def test_a_failing_line_of_setup_fails_the_build_with_its_last_lines(site):
    output = site.build(setup="echo the cause >&2\n(exit 7) | cat\necho unreached", expect=1).output
    assert output.splitlines() == ["[setup] the cause", "gpuyard: the --setup command ended with status 7"]


@pytest.mark.parametrize("installer", ["uv pip", *slow("pip")])
def test_what_setup_installs_is_kept_and_is_the_same_on_a_later_node(site, installer):
    site.index.wheel("plain", "1")
    site.index.source("compiled", "1")
    options = {"image": "mine", "setup": f"{installer} install --index-url {site.index.url} plain compiled"}
    first = site.build(**options)
    site.index.wheel("plain", "2")
    assert site.build("later", after=first, **options).versions("plain", "compiled") == ["1", "1"]
    assert not list(site.image_packages.glob("plain*"))
    assert site.builds == ["compiled"]


@pytest.mark.full
def test_a_setup_that_replaces_its_own_version_still_works_on_a_later_node(site):
    for version in "12":
        site.index.wheel("plain", version)
    setup = "pip install plain==2 && pip install plain==1"
    assert site.build("later", after=site.build(setup=setup), setup=setup).versions("plain") == ["1"]


def test_what_a_job_has_installed_by_itself_does_not_reach_the_next_job(site):
    site.index.wheel("plain", "1")
    site.index.wheel("plain", "2")
    declare(site, "requirements", "plain==1")
    site.build().run("pip", "install", "plain==2")
    assert site.build().versions("plain") == ["1"]


def test_a_script_that_runs_uv_finds_the_environment_as_venv(site):
    site.index.wheel("plain", "1")
    declare(site, "lock", "plain")
    script = "[ -d .venv ] || uv venv; source .venv/bin/activate; python -c 'import plain; print(plain.version)'"
    write(site.code / "run.sh", script)
    assert site.build(command=["bash", "run.sh"]).run("bash", "-e", "run.sh") == "1"
