"""Between the wire's messages and the rules' own terms."""

import math

from trisafed.common.layout import Layout
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.settings import Settings
from trisafed.server.rules.claims import Report, usable_metrics
from trisafed.server.rules.facts import Task, Update, Work
from trisafed.server.rules.layers import scope


def task_to_proto(task: Task, layout: Layout, settings: Settings) -> pb.Task:
    return pb.Task(
        id=task.id,
        round=task.version + 1,
        groups=scope(layout, task),
        codec=settings.wire.upload,
        send_values=settings.weighting.sends_values,
        training=pb.Training(**settings.train.model_dump()),
        seconds=task.seconds,
        notice=task.notice,
    )


def report_from_proto(report: pb.Report) -> Report:
    return Report(
        report.examples if report.HasField("examples") else None,
        report.sre if report.HasField("sre") else None,
    )


def _work_from_proto(work: pb.Work) -> Work:
    # Training that diverged is refused for its weights, with a better message.
    distances = work.distances if all(0 <= far < math.inf for far in work.distances) else ()
    return Work(
        work.passes or 1, work.inertia, work.steps, work.seconds, tuple(distances), work.adaptive
    )


def update_from_proto(header: pb.UpdateChunk.Header, name: str) -> Update:
    return Update(
        task=header.task,
        client=name,
        version=header.version,
        examples=header.examples,
        at=0,  # stamped when it is accepted
        entropy=header.entropy if header.HasField("entropy") else None,
        labels=header.labels if header.HasField("labels") else None,
        metrics=usable_metrics(header.metrics),
        work=_work_from_proto(header.work),
        parts=tuple((part.group, part.codec) for part in header.parts),
    )
