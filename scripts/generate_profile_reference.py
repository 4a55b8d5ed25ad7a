"""Rewrite the tables of keys in docs/profile.md from the models."""

import json
from pathlib import Path

from gpuyard.profile import Profile
from gpuyard.profile.update_policy import Blocker, Effect, update_policy

PAGE = Path(__file__).parent.parent / "docs" / "profile.md"
MARKER = "<!-- Generated from here on by scripts/generate_profile_reference.py. -->\n"
HEADER = "| Key | Default | Description | Before a change | Takes effect |\n|---|---|---|---|---|\n"


def legend():
    """Returns the section that explains the terms in the last two columns."""

    def terms(heading, kind):
        rows = "".join(f"| {term.label} | {term.meaning} |\n" for term in kind)
        return f"| {heading} | Meaning |\n|---|---|\n{rows}"

    return (
        "\n## Changing a deployed cluster\n\n"
        "The last two columns of the tables below give each key's update policy. `gpuyard deploy` refuses an edit\n"
        "until you have done what is under *Before a change*. If that column is empty, nothing is needed.\n\n"
        f"{terms('Before a change', Blocker)}\n{terms('Takes effect', Effect)}"
    )


def tables(section, path=""):
    """Yields the table of a section's keys, and then the tables of the sections inside it."""
    rows, inner_sections = [], []
    for name, field in section.model_fields.items():
        key, policy = field.alias or name, update_policy(section, name)
        about = section.descriptions().get(key, "")
        if inner := section.section_under(key):
            inner_path = f"{path}.{key}".lstrip(".")
            inner_sections.append((inner, inner_path))
            about = f"{about} See [{inner_path}](#{inner_path.replace('.', '')}).".strip()
        rows.append(
            f"| `{key}` | {default_of(field)} | {about} | {required_actions(policy)} | {policy.effect.label} |\n"
        )
    yield f"\n## {path or 'Top level'}\n\n{section.__doc__}\n\n{HEADER}{''.join(rows)}"
    for inner, inner_path in inner_sections:
        yield from tables(inner, inner_path)


def required_actions(policy):
    return "; ".join(
        f"{each.condition}: {each.blocker.label}" if each.condition else each.blocker.label
        for each in policy.restrictions
    )


def default_of(field):
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None:
        return ""
    return f"`{json.dumps(field.default) if isinstance(field.default, bool) else field.default}`"


def page():
    """Returns the whole page: its own introduction, followed by the generated part."""
    return PAGE.read_text().partition(MARKER)[0] + MARKER + legend() + "".join(tables(Profile))


if __name__ == "__main__":
    PAGE.write_text(page())
