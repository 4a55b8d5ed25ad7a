"""The workflow of each command, from its checks to its last change, with no argument parsing or formatting."""
