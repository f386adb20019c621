import os

import pytest
import torch

import kcompile
from kcompile.cli import main

RULES = "output a, b, c: bool rule: a -> b"
EMBED = "embed rules.kr --epochs 1 --dimension 4"
WRITERS = [
    *(("rules.kr", name) for name in ("model.pt", "notes.md", "x.cnf", "x.nnf", "x.d4.nnf")),
    *[("rules.kr", "x.sdd"), ("draw rules.pt", "logo.svg"), (EMBED, "model.pt")],
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules.kr").write_text(RULES)
    kcompile.compile_text(RULES).save("rules.pt")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("command", "name"), WRITERS)
def test_a_command_replaces_only_its_own_kind(folder, capsys, command, name):
    if name == "model.pt":
        torch.save(torch.nn.Linear(2, 2).state_dict(), name)
    else:
        (folder / name).write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    words, before = [*command.split(), "-o", name], contents(folder)
    assert main(words) == 1
    assert "--force" in capsys.readouterr().err
    assert contents(folder) == before
    assert main([*words, "--force"]) == 0
    assert (folder / name).read_bytes() != before[folder / name]
    assert main(words) == 0


def test_the_vtree_beside_an_sdd_is_an_output_too(folder):
    (folder / "x.vtree").write_text("notes")
    before = contents(folder)
    assert main(["rules.kr", "-o", "x.sdd"]) == 1
    assert contents(folder) == before


def test_an_empty_file_holds_nothing_to_lose(folder):
    (folder / "new.pt").touch()
    assert main(["rules.kr", "-o", "new.pt"]) == 0
    assert kcompile.load("new.pt").model_count() == 6


@pytest.mark.skipif(os.geteuid() == 0, reason="no file is read-only for root")
def test_a_read_only_file_stays(folder, capsys):
    (folder / "rules.pt").chmod(0o444)
    assert main(["rules.kr", "-o", "rules.pt"]) == 1
    assert "read-only" in capsys.readouterr().err


def test_save_replaces_only_its_own_kind(folder):
    rules = kcompile.load("rules.pt")
    embedder = kcompile.train_embedder(rules, epochs=1, dimension=4)
    embedder.save("embedder.pt")
    torch.save(kcompile.SemanticLoss(rules), "module.pt")
    (folder / "link.pt").symlink_to("module.pt")
    for saver, own, other in [
        (rules, "rules.pt", "embedder.pt"),
        (embedder, "embedder.pt", "rules.pt"),
    ]:
        saver.save(own)
        before = contents(folder)
        for name in (other, "module.pt", "link.pt"):
            with pytest.raises(kcompile.ArtifactError, match="force=True"):
                saver.save(name)
        assert contents(folder) == before
    for saver, own in [(rules, "rules.pt"), (embedder, "embedder.pt")]:
        saver.save("module.pt", force=True)
        assert (folder / "module.pt").read_bytes() == (folder / own).read_bytes()
