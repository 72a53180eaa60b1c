"""Change a paired cohort's list of cases: `--skip-missing` and `--split-frames`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastseg.cohort.discovery.file_index import Files, map_paths
from fastseg.cohort.discovery.frame_ids import format_frame_id
from fastseg.cohort.discovery.pairing import NO_PREDICTION, Case, Cohort, make_problem
from fastseg.errors import FastsegError, InputError
from fastseg.volumes.frames import count_frames
from fastseg.volumes.locations import Frame, format_frame
from fastseg.volumes.opening import open_input


def skip_missing_cases(cohort: Cohort, inventory: Mapping[str, Any] | None = None) -> Cohort:
    """Drop the cases that no method predicts. Any other stays, so that omitting it is no gain.

    `inventory` describes the run that this command adds to, whose methods count too.
    """
    kept_ids = {problem.case for problem in cohort.problems if problem.cause != NO_PREDICTION}
    for method, cases in inventory["methods"].items() if inventory else ():
        if method not in cohort.methods:
            kept_ids.update(cases)
    skipped_ids = {
        case.id
        for case in cohort.cases
        if case.id not in kept_ids and not any(case.predictions.values())
    }
    if not skipped_ids:
        return cohort
    if len(skipped_ids) == len(cohort.cases):
        raise FastsegError("No readable reference has a prediction.")
    note = f"{len(skipped_ids)} of {len(cohort.cases)} cases have no prediction, and were left out."
    return replace(
        cohort,
        cases=[case for case in cohort.cases if case.id not in skipped_ids],
        problems=[problem for problem in cohort.problems if problem.case not in skipped_ids],
        notes=(*cohort.notes, note),
    )


def split_into_frames(cohort: Cohort) -> Cohort:
    """Make each time point a case, whose patient is the case that it came from."""
    cases: list[Case] = []
    frame_ids: dict[str, list[str]] = defaultdict(list)
    errors: dict[str, InputError] = {}
    for case in cohort.cases:
        try:
            frame_count = count_frames(open_input(case.reference))
        except InputError as error:
            errors[case.id] = error
            continue
        frames = [_make_frame_case(case, index, frame_count) for index in range(frame_count)]
        frame_ids[case.id] = [frame.id for frame in frames]
        cases += frames
    if not cases:
        raise next(iter(errors.values()))
    problems = [make_problem("", case, error) for case, error in errors.items()]
    for problem in cohort.problems:
        problems += [
            problem._replace(case=case_id)
            for case_id in frame_ids.get(problem.case, [problem.case])
        ]
    return replace(cohort, cases=cases, problems=problems, has_frames=True)


def _make_frame_case(case: Case, index: int, frame_count: int) -> Case:
    def locate_frame(files: Files) -> Files:
        return map_paths(lambda path: format_frame(Frame(path, index, frame_count)), files)

    fields = {"patient": case.id, **case.metadata.get("", {}), "frame": str(index)}
    return replace(
        case,
        id=format_frame_id(case.id, index),
        reference=locate_frame(case.reference),
        predictions={
            method: files and locate_frame(files) for method, files in case.predictions.items()
        },
        metadata=case.metadata | {"": fields},
    )
