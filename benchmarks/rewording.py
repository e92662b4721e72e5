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
        To which histologic category does this tumour belong? | Name the histological variant. |
        Lobular or ductal? | What histotype is this carcinoma? | I need the tumour's histological subtype. |
        Subtype this breast cancer for me. | Under the microscope, what type of tumor is it? |
        Which kind of invasive cancer is on this slide? | State the histopathological type. |
        How is this carcinoma typed histologically?""",
    "progesterone_receptor": """
        Will the progesterone receptor stain be positive? | Give me the PR result. |
        Is there PgR expression in the tumour? | What would PR immunostaining reveal? |
        I need the progesterone status. | Are progesterone receptors present? |
        Call the PR status of this case. | Is this tumor PR negative? |
        State whether the progesterone receptor is positive. |
        How does the cancer stain for progesterone receptor?""",
    "her2": """
        What would the HER2 stain score? | Give me the HER2 result. | Rate HER2 from 0 to 3+. |
        How much HER2 does the tumour express? | I need the ERBB2 immunoscore. |
        Call the HER2 status of this case. | Is this tumor HER2 negative? |
        State the Her2/neu staining intensity. | What level of HER2 is expected? |
        How does the cancer stain for HER-2?""",
    "vital_status": """
        Is this patient deceased? | Dead or alive? | Is she still living? | Do you think the patient died? |
        State whether the patient is living. | I need the vital status of this case. |
        Was the patient dead at follow-up? | Does the record list this person as alive? |
        Guess if the patient has died. | Is the patient among the survivors?""",
    "survival": """
        How many years might this patient live? | Give me a survival estimate. |
        What is the predicted time until death? | How long has she got? | Forecast the patient's survival. |
        I need the prognosis of this case. | State the expected length of survival. |
        For how many months will the patient survive? | What survival can be expected? |
        How soon is death likely?""",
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
