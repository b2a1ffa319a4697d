"""What the `shoal` command says to someone who has not used it yet."""

import re
import shlex

import pytest

from shoal.cli import main
from support.commands import SHOAL, succeed


def test_without_arguments_it_shows_its_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    listed = re.findall(r"^    (\w+) ", capsys.readouterr().out, re.MULTILINE)
    assert listed == ["train", "run", "list", "check", "compare", "info"]


def test_one_kind_of_plugin_can_be_listed(capsys):
    main(["list", "topology"])
    shown = capsys.readouterr().out
    assert re.findall(r"^\S+", shown, re.MULTILINE) == ["topology="] and "\n  ring " in shown


def test_a_misspelt_kind_lists_nothing(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["list", "model", "optimizers"])
    shown = capsys.readouterr()
    assert not shown.out and "Did you mean optimizer?" in shown.err


def test_the_help_of_train_has_the_choices_and_an_example_that_composes(tmp_path):
    shown = succeed(*SHOAL, "train", "--help", cwd=tmp_path).stdout
    assert "inner: adam, adamw, rmsprop, sgd" in shown
    example = shlex.split(re.search(r"^  shoal (.*)", shown, re.MULTILINE)[1])
    assert "alpha: 0.2" in succeed(*SHOAL, *example, "--cfg", "job", cwd=tmp_path).stdout
