"""The function behind each kind of job. A child imports only its own, since all of them take long to load."""

from collections.abc import Callable
from typing import assert_never

from intentcage.daemon.jobs import JobKind

Function = Callable[..., object]


def load(kind: JobKind) -> Function:
    match kind:
        case JobKind.SURVEY:
            from intentcage.daemon import survey

            return survey.survey
        case JobKind.FIND_SURROUNDINGS:
            from intentcage.client import surroundings_job

            return surroundings_job.find
        case JobKind.FIND_COMMITTED | JobKind.FIND_BROUGHT:
            from intentcage.daemon.git import commits

            return commits.find_committed if kind is JobKind.FIND_COMMITTED else commits.find_brought
        case JobKind.INFER:
            from intentcage.inference.job import infer_for

            return infer_for
        case JobKind.NOTIFY:
            from intentcage.notifier.job import deliver

            return deliver
        case JobKind.LIST_STEPS | JobKind.READ_VERSIONS | JobKind.UNDO:
            return _of_the_history()[kind]
        case (
            JobKind.READ_MARKS
            | JobKind.COMPARE_STAGE
            | JobKind.READ_STAGE
            | JobKind.RENEW_BASELINE
            | JobKind.APPLY_STAGE
        ):
            return _of_stages()[kind]
        case JobKind.OBTAIN_IMAGE | JobKind.LIST_IMAGES | JobKind.PRUNE_IMAGES:
            return _of_images()[kind]
        case JobKind.CAPTURE_LAYER:
            from intentcage.daemon.stores.systems.unprivileged import layers

            return layers.capture
        case JobKind.EXPORT_SNAPSHOT | JobKind.IMPORT_SNAPSHOT:
            from intentcage.daemon.stores.systems.unprivileged import archives

            return archives.export if kind is JobKind.EXPORT_SNAPSHOT else archives.take_in
        case JobKind.OBTAIN_VM:
            from intentcage.daemon.stores.systems.unprivileged import vm

            return vm.obtain
        case JobKind.OBTAIN_WASM:
            from intentcage.daemon.stores.systems.unprivileged import wasm

            return wasm.obtain
    assert_never(kind)


def _of_the_history() -> dict[JobKind, Function]:
    from intentcage.daemon.stores.history.unprivileged import jobs

    return {JobKind.LIST_STEPS: jobs.list_steps, JobKind.READ_VERSIONS: jobs.read_versions, JobKind.UNDO: jobs.undo}


def _of_stages() -> dict[JobKind, Function]:
    from intentcage.daemon.stores.stage.unprivileged import jobs

    return {
        JobKind.READ_MARKS: jobs.read_marks,
        JobKind.COMPARE_STAGE: jobs.compare,
        JobKind.READ_STAGE: jobs.read,
        JobKind.RENEW_BASELINE: jobs.renew_baseline,
        JobKind.APPLY_STAGE: jobs.apply,
    }


def _of_images() -> dict[JobKind, Function]:
    from intentcage.daemon.stores.systems.unprivileged import images

    return {
        JobKind.OBTAIN_IMAGE: images.obtain,
        JobKind.LIST_IMAGES: images.listing,
        JobKind.PRUNE_IMAGES: images.prune,
    }
