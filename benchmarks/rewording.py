"""How the default preset takes questions that it never saw, on the held-out patients of a cross-validation.

python benchmarks/rewording.py CROSSVAL_DIR --dataset wsi-vqa [--other-organs CAPTION_DATASET]
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import mean

from dataset_builder.folder import group_by_patient, open_dataset
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.models.answering_w2t import UNFAMILIAR_QUESTION, UNFAMILIAR_SLIDE

# A language model wrote these. None is among the training wordings, and no setting was chosen on them.
REWORDINGS = {
    "histological_type": """
        What histological category is this tumour in? | Please name the type of this carcinoma. |
        Is the carcinoma lobular, or is it ductal? | Which subtype does the tissue suggest? |
        Can you type this tumor histologically? | I want to know the cancer's histologic subtype. |
        What form of carcinoma is this, by histology? | Assign a histological subtype. |
        By its morphology, which tumour type is it? | What would the report give as histologic type?""",
    "progesterone_receptor": """
        Do the tumour cells carry progesterone receptors? | Please give the PR finding. |
        Would this stain positive for PgR? | What is expected on progesterone receptor IHC? |
        I want to know whether PR is expressed. | Is PR lost in this cancer? |
        Assign a progesterone receptor status. | Judging by morphology, is PR positive? |
        What would the report give for PR? | Positive or negative for the progesterone receptor?""",
    "her2": """
        Do the tumour cells overexpress HER2? | Please give the HER2 finding. |
        Would this stain 3+ for HER2? | What is expected on HER2 IHC? | I want to know the ERBB2 score. |
        Is HER2 low in this cancer? | Assign a Her2/neu score. |
        Judging by morphology, what is the HER2 result? | What would the report give for HER2? |
        Which HER-2 category applies?""",
    "vital_status": """
        Is the patient now dead? | Please say if the patient is alive. | Living or deceased? |
        Was a death recorded for this patient? | I want to know whether she has died. |
        Does the patient remain alive? | Assign a vital status. |
        Judging by morphology, is the patient alive? | What would the registry give as vital status? |
        At last contact, was this patient living?""",
    "survival": """
        How long is this patient expected to live? | Please give a survival forecast. |
        How many days of life remain? | What survival time do you foresee? |
        I want to know the patient's life expectancy. | Until when will she survive? | Assign a prognosis. |
        Judging by morphology, how long will they live? | What would the median survival be? |
        How far off is death likely to be?""",
}
OTHER_SUBJECTS = """
        What is the ER status? | Predict the estrogen receptor. | What is the nuclear grade? |
        What is the Ki67 score? | How large is the tumour? | Is there necrosis? |
        What type of biopsy is this? | Are lymph nodes involved? | What is the E-cadherin status? |
        What is the pathologic stage?"""
OFF_TOPIC = """
        Who wrote Hamlet? | What time is it? | Translate this into German. | How do I bake bread? |
        What is two plus two? | Which team won the cup? | Recommend a film. | Where is the nearest station? |
        Write a poem. | Is it raining?"""


def listed(text):
    return [question.strip() for question in text.split("|")]


def ask(checkpoint, bags, questions, **options):
    asked = [[{"question": question} for question in questions]]
    return [
        row
        for at in range(0, len(bags), 16)
        for row in checkpoint.answer(bags[at : at + 16], asked * len(bags[at : at + 16]), **options)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crossval", type=Path)
    parser.add_argument("--dataset", default="wsi-vqa")
    parser.add_argument(
        "--other-organs", help="A dataset of the same encoder whose rows have a tumour type as `label`."
    )
    arguments = parser.parse_args()
    dataset, found = open_dataset(arguments.dataset), defaultdict(list)
    for folder in sorted(min((arguments.crossval / "runs" / "default").iterdir()).glob("fold-*")):
        checkpoint = Checkpoint.load(folder / "model")
        rows = [
            row for row in dataset.rows("train", "validation") if row["patient_id"] not in checkpoint.training_patients
        ]
        patients = list(group_by_patient(rows).values())
        bags = [dataset.load_bag(own[0]["bags"]) for own in patients]
        for task, text in REWORDINGS.items():
            if known := [question for question in listed(text) if checkpoint.processor.task_of(question)]:
                raise SystemExit(f"Training saw {known}.")
            for usual, *reworded in ask(
                checkpoint, bags, [checkpoint.tasks[task].questions[0], *listed(text)], num_beams=1
            ):
                found[f"{task}: answer kept"] += [answer["answer"] == usual["answer"] for answer in reworded]
                found[f"{task}: task recognised"] += [answer.get("task") == task for answer in reworded]
            found["held-out slides flagged"].append(
                mean(UNFAMILIAR_SLIDE in a["out_of_scope"] for (a,) in ask(checkpoint, bags, ["her2"]))
            )
        (others,), (off_topic,) = (ask(checkpoint, bags[:1], listed(text)) for text in (OTHER_SUBJECTS, OFF_TOPIC))
        found["other subjects taken for a task"] += ["task" in answer for answer in others]
        found["off-topic questions flagged"] += [UNFAMILIAR_QUESTION in answer["out_of_scope"] for answer in off_topic]
        (closed,) = ask(checkpoint, bags[:1], [row["question"] for row in rows if row["choices"]], max_new_tokens=1)
        found["held-out questions flagged"] += [UNFAMILIAR_QUESTION in answer["out_of_scope"] for answer in closed]
        if arguments.other_organs:
            organs = open_dataset(arguments.other_organs)
            foreign = [organs.load_bag(row["bags"]) for row in organs.rows() if row["label"] != "BRCA"]
            found["slides of other organs flagged"] += [
                UNFAMILIAR_SLIDE in a["out_of_scope"] for (a,) in ask(checkpoint, foreign, ["her2"])
            ]
    for name, values in sorted(found.items()):
        print(f"{mean(values):6.1%}  {name}")


if __name__ == "__main__":
    main()
