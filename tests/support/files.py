"""Runs `gpuyard cp` and `gpuyard ls` in this process, on a deployed cluster that has a bucket of the test's own."""

import io
import json
import random
import sys
from pathlib import Path

import pytest

from gpuyard.cli import app
from gpuyard.operations.files.journal import Journal
from gpuyard.operations.files.steps import PART_BYTES
from gpuyard.profile.model import Checkpoints, Lustre

# A file of this size has three parts.
LARGE = 2 * PART_BYTES + 1000


def content(seed, size=LARGE):
    return random.Random(seed).randbytes(size)


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def read_files(folder):
    """A link is given as its target."""
    return {
        str(path.relative_to(folder)): str(path.readlink()) if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


class Shell:
    """Any cluster's name leads to `handle`, whose prefix is `p`."""

    def __init__(self, handle, monkeypatch, capsys):
        self.handle, self.s3, self.bucket = handle, handle.aws.s3, handle.bucket
        self._monkeypatch, self._capsys = monkeypatch, capsys
        self.configure(checkpoints=Checkpoints(prefix="p"))
        for command in ("cp", "ls"):
            monkeypatch.setattr(f"gpuyard.cli.commands.{command}.open_named_cluster", lambda *_: handle)

    def configure(self, **storage):
        profile = self.handle.profile
        self.handle.profile = profile.model_copy(update={"storage": profile.storage.model_copy(update=storage)})

    def add_lustre(self):
        self.configure(lustre=Lustre(capacity_gib=1200))

    def gpuyard(self, *arguments, expect=0, stdin="", at_terminal=False):
        self._monkeypatch.setattr(sys, "argv", ["gpuyard", *map(str, arguments)])
        self._monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        sys.stdin.isatty = lambda: at_terminal
        with pytest.raises(SystemExit) as ending:
            app.run()
        out, err = self._capsys.readouterr()
        assert ending.value.code == expect, err
        assert all(character.isprintable() or character == "\n" for character in out + err), ascii(out + err)
        return out, err

    def cp(self, *arguments, **options):
        out, err = self.gpuyard("cp", *arguments, **options)
        assert out == ""
        return err

    def cp_until_a_part_has_arrived(self, *arguments):
        """Presses Ctrl-C then."""
        add_part = Journal.add_part

        def interrupt(*record):
            add_part(*record)
            raise KeyboardInterrupt

        with self._monkeypatch.context() as patch:
            patch.setattr(Journal, "add_part", interrupt)
            return self.cp(*arguments, expect=130)

    def ls(self, *arguments):
        return {each["name"]: each for each in json.loads(self.gpuyard("ls", *arguments, "--json")[0])["entries"]}

    def put(self, files, folder="", **options):
        for path, data in files.items():
            self.s3.put_object(Bucket=self.bucket, Key=f"p/{folder}{path}", Body=data, **options)

    def objects(self, folder=""):
        listed = self.s3.list_objects_v2(Bucket=self.bucket, Prefix=f"p/{folder}").get("Contents", [])
        return {
            key.removeprefix(f"p/{folder}"): self.s3.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            for key in (each["Key"] for each in listed)
        }

    def open_uploads(self, path):
        listed = self.s3.list_multipart_uploads(Bucket=self.bucket, Prefix=f"p/{path}")
        return [each["UploadId"] for each in listed.get("Uploads", [])]
