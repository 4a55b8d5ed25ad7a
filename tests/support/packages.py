"""Tiny packages, and an index on loopback that serves them to the real pip and uv."""

import base64
import contextlib
import functools
import http.server
import inspect
import tarfile
import threading

from tests.support.commands import run


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def make_wheel(folder, name, version, requires=(), files=None):
    """Writes a wheel whose module has a `version`, and returns the file's name. The build backend runs this too."""
    import zipfile

    file, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = dict(files or {f"{name}.py": f"version = {version!r}"})
    files[f"{info}/METADATA"] = head + "".join(f"Requires-Dist: {each}\n" for each in requires)
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{file}", "w") as wheel:
        for path, text in files.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100755 << 16
            wheel.writestr(member, text)
    return file


_BACKEND = """
import os
{first}
def prepare_metadata_for_build_wheel(folder, *_, **__):
    import zipfile
    zipfile.ZipFile(os.path.join(folder, make_wheel(folder, *PACKAGE))).extractall(folder)
    return "%s-%s.dist-info" % PACKAGE[:2]
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
def build_wheel(folder, *_, **__):
    with open(os.environ.get("BUILD_LOG", os.devnull), "a") as log:
        print(PACKAGE[0], file=log)
    return make_wheel(folder, *PACKAGE, files={{PACKAGE[0] + ".py": "version = %r" % ({version})}})
def build_editable(folder, *_, **__):
    return make_wheel(folder, *PACKAGE, files={{PACKAGE[0] + ".pth": os.path.abspath("src")}})
PACKAGE = {package!r}
"""


def make_source(folder, name, version="1", *, requires=(), imports=None, tools=(), project="", prelude=""):
    """Writes a source package that notes each build in $BUILD_LOG.

    Its build can import a package without declaring it. The module's `version` is then that package's.
    `prelude` is code that its build backend runs first, each time that it is called.
    """
    text = _BACKEND.format(
        first=prelude + "".join(f"import {each}\n" for each in [*tools, imports] if each),
        version=f"{imports}.version" if imports else repr(version),
        package=(name, version, list(requires)),
    )
    write(folder / "backend.py", inspect.getsource(make_wheel) + text)
    build_system = f'[build-system]\nrequires = {list(tools)}\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    write(folder / "pyproject.toml", build_system + project)
    return folder


def commit(folder):
    """Commits the folder's files to its git repository, and returns the repository's address."""
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (("init", "-q"), ("add", "."), ("commit", "-qm", "change")):
        run(*git, *arguments)
    return f"git+file://localhost{folder}"


class Index:
    """A package index in a folder. `url` is its address while it is served."""

    def __init__(self, folder):
        self.folder, self.url, self.login = folder, "", None
        folder.mkdir()

    def wheel(self, name, version, requires=(), files=None):
        (self.folder / name).mkdir(exist_ok=True)
        return f"{self.url}/{name}/{make_wheel(self.folder / name, name, version, requires, files)}"

    def source(self, name, version, **options):
        source = make_source(self.folder / f".sources/{name}-{version}", name, version, **options)
        write(source / "PKG-INFO", f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n")
        (self.folder / name).mkdir(exist_ok=True)
        with tarfile.open(self.folder / name / f"{source.name}.tar.gz", "w:gz") as archive:
            archive.add(source, source.name)

    @contextlib.contextmanager
    def served(self):
        index = self

        class Handler(http.server.SimpleHTTPRequestHandler):
            def send_head(self):
                if index.login and self.headers["Authorization"] != f"Basic {base64.b64encode(index.login).decode()}":
                    return self.send_error(401)
                return super().send_head()

            def log_message(self, *_):
                pass

        handler = functools.partial(Handler, directory=self.folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            try:
                yield self
            finally:
                server.shutdown()
