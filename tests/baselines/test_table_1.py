import json

from benchmarks import paper_table_1

TINY = "hidden_size=16,intermediate_size=16,encoder_layers=0,decoder_layers=1,heads=1,num_beams=1"


def test_it_prints_both_rules_lists_a_missing_extractor_and_resumes(planted, tmp_path, capsys):
    (missing := tmp_path / "empty").mkdir()
    out = tmp_path / "table"
    command = f"--dataset {planted.dataset.root} --out {out} --no-meteor --config_overrides {TINY} --num_train_epochs 1"
    command += " --per_device_train_batch_size 16 --disable_tqdm true --text_extractor scratch"
    assert paper_table_1.main([*command.split(), str(missing)]) == 1

    stored = out / "planted/scratch/report/metrics.json"
    metrics, written = json.loads(stored.read_bytes()), stored.stat().st_mtime_ns
    strict, released = (100 * figures["choice_accuracy"]["value"] for figures in (metrics, metrics["released"]))
    header, _, row, *notes = (out / "table.md").read_text().splitlines()
    assert dict(zip(header.split(" | "), row.split(" | "), strict=True))["Accuracy"] == f"{strict:.1f} ({released:.1f})"
    assert "synthetic data" in row and f"The text extractor {missing} did not load" in notes[-1]

    capsys.readouterr()
    assert paper_table_1.main(command.split()) == 0
    assert row in capsys.readouterr().out and stored.stat().st_mtime_ns == written
