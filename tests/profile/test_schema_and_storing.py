import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from gpuyard.profile import load_profile
from gpuyard.profile.schema import profile_schema
from gpuyard.profile.stored import StoredProfile, encode_sections
from gpuyard.util.errors import OperationError
from tests.support.profiles import SAMPLES, make_profile, profile_data, write_profile


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda file: file.stem)
def test_the_schema_accepts_the_samples(sample):
    schema = profile_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    assert list(jsonschema.Draft202012Validator(schema).iter_errors(YAML(typ="safe").load(sample))) == []


@pytest.mark.parametrize(
    "edits",
    [
        {"stray": 1},
        {"compute__nodes": 0},
        {"compute__instance_type": "p9"},
        {"storage__datasets__a": "corp"},
        {"name": None},
    ],
)
def test_the_schema_rejects_what_the_loader_rejects(edits):
    assert not jsonschema.Draft202012Validator(profile_schema()).is_valid(profile_data(**edits))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda file: file.stem)
def test_a_stored_profile_comes_back_whole(sample, tmp_path):
    profile = load_profile(sample)
    assert (
        load_profile(StoredProfile.decode(encode_sections(profile)).write(tmp_path)).model_dump()
        == profile.model_dump()
    )


def test_a_stored_profile_carries_its_script_and_no_local_path(tmp_path):
    (tmp_path / "setup.sh").write_bytes(b"\xef\xbb\xbfecho '{{resolve:ssm:secret}}'\r\n")
    text = encode_sections(load_profile(write_profile(tmp_path, compute__setup="setup.sh")), scripts=True)
    assert str(tmp_path) not in text
    assert "{{resolve" not in text
    (elsewhere := tmp_path / "elsewhere").mkdir()
    restored = load_profile(StoredProfile.decode(text).write(elsewhere))
    assert restored.compute[0].setup.read_bytes() == b"echo '{{resolve:ssm:secret}}'\n"


def test_a_profile_stored_by_a_later_release_asks_for_an_upgrade():
    with pytest.raises(OperationError, match="upgrade"):
        StoredProfile.decode(json.dumps({"format": 2, "profile": profile_data(), "files": {}}))


def test_never_is_still_never_after_storing():
    stored = StoredProfile.decode(encode_sections(make_profile(teardown__idle_after="never")))
    assert stored.profile.teardown.policy("demo").idle_after is None
