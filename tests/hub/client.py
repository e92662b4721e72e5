"""What a user does with the Hub, in a process of its own. It writes what each step gave or raised, for the tests.

usage: client.py share|bare, in the folder that test_hub.py fills.
"""

import gc
import json
import os
import shutil
import sys
from pathlib import Path

results = {"other hosts": []}
QUESTION = "What is the marker?"


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        results["other hosts"].append(str(arguments[0]))
        raise PermissionError(f"A test may not reach {arguments[0]}")


def refusal(name, function, *arguments, **options):
    try:
        function(*arguments, **options)
        results[name] = "It was not refused."
    except (OSError, ValueError) as error:
        results[name] = str(error)


def w2t(command):
    from w2t_cli.main import app

    app(command.split(), standalone_mode=False)


def share_models(bag):
    from transformers import pipeline

    from w2t_hf import Checkpoint

    shutil.copytree("model", "edited")
    w2t("evaluate edited --dataset planted --out report --no-meteor --update-card")
    shutil.copytree("report", "model/report")
    w2t("push model me/model --report model/report")
    local = Checkpoint.load("model")
    results["hashes"] = [local.hash, Checkpoint.load("me/model").hash]
    asks = [pipeline("slide-question-answering", model=name) for name in ("model", "me/model")]
    results["answers"] = [ask(bag, QUESTION) for ask in asks]

    edited = Checkpoint.load("edited")
    edited.model.push_to_hub("me/pushed")
    edited.processor.push_to_hub("me/pushed")
    edited.model.save_pretrained("edited", push_to_hub=True, repo_id="me/saved")
    edited.processor.save_pretrained("edited", push_to_hub=True, repo_id="me/saved")
    asks[0].push_to_hub("me/pipeline")
    results["hashes"] += [Checkpoint.load(f"me/{name}").hash for name in ("pushed", "saved", "pipeline")]
    local.processor.push_to_hub("me/published-processor", private=False)
    w2t("push model me/published --public")

    refusal("public: command", w2t, "push model me/open")
    refusal("public: model", local.model.push_to_hub, "me/open")
    refusal("public: config", local.model.config.push_to_hub, "me/open")
    refusal("public: processor", local.processor.save_pretrained, "copy", push_to_hub=True, repo_id="me/open")
    refusal("foreign", w2t, "push model me/thesis")
    shutil.copytree("model", "annotated")
    Path("annotated/README.md").write_text(f"{local.card}\nTrained in {Path.cwd()}.\n")
    refusal("path", w2t, "push annotated me/annotated")


def share_adapters():
    from w2t_hf import Checkpoint

    train = "train --dataset me/data --least_steps 0 --max_steps 1 --disable_tqdm true"
    push = "--output_dir never --push_to_hub true --hub_model_id"
    refusal("public: training", w2t, f"{train} {push} me/open")
    refusal("reader", w2t, f"{train} {push} me/model --hub_token hf_dummy_reader")
    refusal("training on a local base", w2t, f"{train} {push} me/never --adapt_from model")
    token = os.environ.pop("HF_TOKEN")
    refusal("no token", w2t, f"{train} {push} me/never")
    os.environ["HF_TOKEN"] = token

    w2t(f"{train} --adapt_from me/model --output_dir tuned --push_to_hub true")
    w2t(f"{train} --adapt_from model --output_dir adapter")
    refusal("local base", w2t, "push adapter me/adapter")
    w2t("merge adapter --out merged")
    refusal("another's report", w2t, "push merged me/merged --report report")
    w2t("push merged me/merged")
    refusal("wrong base", w2t, "push adapter me/adapter --base-model me/merged")
    refusal("adapter over its base", w2t, "push adapter me/model --base-model me/model")
    w2t("push adapter me/adapter --base-model me/model")
    results["adapters"] = [Checkpoint.load(name).hash for name in ("adapter", "me/adapter", "tuned", "me/tuned")]


def share_datasets():
    import datasets

    from dataset_builder.folder import open_dataset
    from w2t_hf import load_bag

    # It would ask the dataset viewer's host.
    datasets.config.USE_PARQUET_EXPORT = False
    w2t("push larger/planted me/data")
    w2t("push planted me/data")
    refusal("public: dataset", w2t, "push planted me/open")
    row = datasets.load_dataset("me/data", split="test")[0]
    results["bags"] = [load_bag(row["bags"], dataset=name).features.tolist() for name in ("planted", "me/data")]
    results["rows"] = [datasets.load_dataset("me/data", split="test").to_list(), open_dataset("me/data").rows("test")]


def answer_without_the_package(bag):
    sys.modules["w2t_hf"] = None
    from transformers import AutoModel, AutoProcessor

    model, processor = (auto.from_pretrained("me/model", trust_remote_code=True) for auto in (AutoModel, AutoProcessor))
    tokens = model.generate(**processor(bags=[bag], text=[QUESTION]))
    results["answer"] = processor.batch_decode(tokens, skip_special_tokens=True)[0]
    results["module"] = type(model).__module__
    processor.push_to_hub("me/from-bare")


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    gc.disable()  # The process is short-lived.
    bag = "planted/bags/P0089.safetensors"
    if sys.argv[1] == "bare":
        answer_without_the_package(bag)
    else:
        share_datasets()
        share_models(bag)
        share_adapters()
    Path(f"{sys.argv[1]}.json").write_text(json.dumps(results))
