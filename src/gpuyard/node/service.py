"""The node's systemd service: start the agent, boot, and take jobs."""

from __future__ import annotations

import traceback
from dataclasses import replace

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.node.agent import Agent
from gpuyard.node.boot import Boot
from gpuyard.node.config import CONFIG_FILE, NodeConfig
from gpuyard.node.job.runner import Runner
from gpuyard.node.log import NodeLog
from gpuyard.node.metadata import read_metadata
from gpuyard.node.system import NodeError, System
from gpuyard.state.records import NodeReport
from gpuyard.util import codec
from gpuyard.util.clock import Clock

# Under /run, so that a restart of the service keeps the outcome and a reboot earns a new one.
OUTCOME_FILE = "/run/gpuyard/boot.json"


def _boot(agent: Agent, log: NodeLog) -> NodeReport:
    def on_step(step: str) -> None:
        log.write(step)
        agent.set_boot_report(replace(agent.boot_report, detail=step))

    boot = Boot(agent.config, agent.system, agent.aws, agent.clock, log, on_step)
    problem = ""
    try:
        boot.run()
    except NodeError as error:
        problem = str(error)
    except Exception as error:
        if not isinstance(error, BotoCoreError | ClientError | OSError):
            log.write(*traceback.format_exc().splitlines())
        problem = f"{agent.boot_report.detail}: {error}"
    log.write(f"boot failed: {problem}" if problem else "ready")
    return replace(agent.boot_report, status="failed" if problem else "ready", detail=problem, warnings=boot.warnings)


def main() -> None:
    system, clock = System.from_environment(), Clock.from_environment()
    config = codec.decode(NodeConfig, system.path(CONFIG_FILE).read_text(encoding="utf-8"))
    agent = Agent(config, read_metadata("instance-id"), system, clock)
    log = NodeLog(agent.aws, config.log_group, f"{config.pool}/{agent.boot_report.name}")

    def settle(outcome: NodeReport) -> None:
        system.write(OUTCOME_FILE, codec.encode(outcome))
        agent.set_boot_report(outcome)

    def on_unfit(outcome: NodeReport) -> None:
        log.write(f"no longer fit for jobs: {outcome.detail}")
        settle(outcome)

    runner = Runner(agent, on_unfit)
    if restarted := system.path(OUTCOME_FILE).exists():
        agent.set_boot_report(codec.decode(NodeReport, system.path(OUTCOME_FILE).read_text(encoding="utf-8")))
        agent.tracker.note_gap(clock.monotonic(), "the agent has only just restarted")
    agent.start()
    if not restarted:
        settle(_boot(agent, log))
    if agent.boot_report.status == "ready":
        runner.start()
    while True:
        log.flush()
        clock.sleep(30)
