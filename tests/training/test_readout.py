from safetensors.torch import load_file

from training.arguments import training_arguments
from training.train import train


def test_options_fitted_in_pieces_get_the_weights_of_one_fit(planted, planted_model, tmp_path, monkeypatch):
    monkeypatch.setattr("training.readout.fitting.QUESTIONS_PER_PIECE", 50)
    train(training_arguments(dataset=planted.dataset.root, output_dir=tmp_path, extra=planted.flags))
    whole, pieces = (load_file(folder / "model.safetensors") for folder in (planted_model, tmp_path))
    for name in ("readout.option_terms", "readout.option_meaning", "readout.slide_term_weight", "readout.option_blend"):
        assert (pieces[name] - whole[name]).norm() < 0.05 * whole[name].norm(), name
