"""`make bench`: the latency, throughput and memory of each interface, with baselines from the same run."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from benchmarks.baseline import time_baseline_network
from benchmarks.features import measure_archive_times, measure_cohort_overhead, measure_revision_times
from benchmarks.inputs import INPUT_FACTORIES, REFERENCE_INPUT, ensure_input_directory
from benchmarks.large_database import measure_job_times
from benchmarks.runner import Row, Section, run_sections, time_call
from benchmarks.scheduling import measure_backlog, measure_quiet_time_delay
from benchmarks.stage_timing import STAGE_FUNCTIONS, record_stage_times
from benchmarks.web_pages import measure_web_pages
from node.core.runtime import tune_worker_runtime
from node.pipeline.runner import Pipeline
from node.pipeline.tasks import MeasurementTask, PipelineConfig
from node.storage.database import Database
from tests.support.dicom_factories import create_blank_images, save_datasets, set_attributes
from tests.support.dicom_peers import Orthanc, Pacs, run_storescp, run_storescu, send_c_echo
from tests.support.external_dependencies import ROOT, run_node_command, wait_until
from tests.support.node_process import NodeProcess

RUN_COUNT = 3
STORESCU_OPTIONS_BY_CODEC = {
    "JPEG-LS": ["--propose-jls-lossless"],
    "JPEG 2000": ["--propose-j2k-lossless"],
    "JPEG lossless": ["--propose-lossless"],
}


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Create a temporary directory under build/. The system's may be a tmpfs, where fsync has no cost."""
    (ROOT / "build").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=ROOT / "build") as directory:
        yield Path(directory)


def read_peak_memory_gb(pid: int) -> float:
    """Return the peak RSS of process `pid`."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def read_cpu_seconds(pid: int) -> float:
    """Return the user and system time of process `pid` and its running descendants."""
    parent = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:2]) for process in (parent, *parent.children(recursive=True)))


def send_input_series(port: int, input_name: str) -> None:
    """Send the series `input_name` to `port` with storescu, in its own transfer syntax."""
    options = next((options for codec, options in STORESCU_OPTIONS_BY_CODEC.items() if codec in input_name), [])
    run_storescu(port, ensure_input_directory(input_name), options=options)


def measure_service_latency() -> Iterator[Row]:
    """Time from storescu's exit until the PACS has the SEG, SR and summary, with quiet_seconds=0. Median of 3 runs."""
    start_cpu_seconds, baseline_seconds = time.process_time(), time_baseline_network()
    yield {
        "Input": "Baseline",
        "Receiving, s": "",
        "To the PACS, s": f"{baseline_seconds:.1f}",
        "Times faster": "",
        "CPU, s": f"{time.process_time() - start_cpu_seconds:.0f}",
        "Worker's peak, GB": "",
    }
    for input_name in INPUT_FACTORIES:
        receive_seconds, delivery_seconds, cpu_seconds = [], [], []
        ensure_input_directory(input_name)
        with (
            create_temporary_directory() as directory,
            Pacs() as pacs,
            NodeProcess(directory / "node", [pacs], quiet_seconds=0, device="auto") as node,
        ):
            for _ in range(RUN_COUNT):
                pacs.received.clear()
                start_cpu_seconds = read_cpu_seconds(node.process.pid)
                receive_seconds.append(time_call(send_input_series, node.port, input_name))
                delivery_seconds.append(time_call(pacs.wait_for_objects, 3))
                (job,) = node.wait_until_idle()
                cpu_seconds.append(read_cpu_seconds(node.process.pid) - start_cpu_seconds)
                assert job.state == "delivered", job
                node.run_command("forget", pacs.received[0].PatientID, "--yes")
            peak_memory_gb = read_peak_memory_gb(node.find_worker_process().pid)
        yield {
            "Input": input_name,
            "Receiving, s": f"{median(receive_seconds):.2f}",
            "To the PACS, s": f"{median(delivery_seconds):.2f}",
            "Times faster": f"{baseline_seconds / median(delivery_seconds):.1f}" if "300" in input_name else "",
            "CPU, s": f"{median(cpu_seconds):.1f}",
            "Worker's peak, GB": f"{peak_memory_gb:.2f}",
        }


def measure_stage_times() -> Iterator[Row]:
    """Time each stage of a warm pipeline, in milliseconds. Median of 3 runs."""
    pipeline = Pipeline(PipelineConfig())
    tune_worker_runtime()
    for input_name in INPUT_FACTORIES:
        files, runs = {path: path.name for path in ensure_input_directory(input_name).iterdir()}, []
        for _ in range(RUN_COUNT):
            with create_temporary_directory() as directory, record_stage_times() as seconds_by_stage:
                pipeline.run_task(MeasurementTask(files=files, results_directory=directory))
            runs.append(seconds_by_stage)
        yield {"Input": input_name} | {
            stage: round(1000 * median(run[stage] for run in runs)) for stage in STAGE_FUNCTIONS
        }


def measure_command_times() -> Iterator[Row]:
    """Time complete commands from a cold start. Median of 3 runs."""
    with create_temporary_directory() as directory:
        save_datasets(set_attributes(create_blank_images(), Rows=60000, Columns=60000), directory / "oversized")
        input_directories = {
            name: ensure_input_directory(name) for name in (REFERENCE_INPUT, "CT, 50 slices", "Hepatobiliary MR, 88")
        }
        input_directories["a header that declares 60,000 × 60,000"] = directory / "oversized"
        for name, input_directory in input_directories.items():
            durations = [
                time_call(run_node_command, "measure", input_directory, "--out", directory / f"{name}{run_index}")
                for run_index in range(RUN_COUNT)
            ]
            yield {"Command": f"`node measure`: {name}", "Seconds": f"{median(durations):.2f}"}
    durations = [time_call(run_node_command, "--help") for _ in range(RUN_COUNT)]
    yield {"Command": "`node --help`", "Seconds": f"{median(durations):.2f}"}


def measure_ingest_throughput() -> Iterator[Row]:
    """Measure images per second for the 300-slice CT from one storescu. Median of 3 runs."""

    def start_node(stack: ExitStack, directory: Path) -> int:
        return stack.enter_context(NodeProcess(directory / "node", [Pacs()], quiet_seconds=600)).port

    def start_orthanc(stack: ExitStack, directory: Path) -> int:
        return stack.enter_context(Orthanc(directory / "orthanc", 1, SyncStorageArea=True).run_server()).port

    def start_storescp(stack: ExitStack, directory: Path) -> int:
        return int(stack.enter_context(run_storescp(directory / "received")).rpartition(":")[2])

    scps = {"This node": start_node, "Orthanc, with fsync": start_orthanc, "storescp, without fsync": start_storescp}
    for name, start_scp in scps.items():
        durations = []
        for _ in range(RUN_COUNT):
            with create_temporary_directory() as directory, ExitStack() as stack:
                durations.append(time_call(send_input_series, start_scp(stack, directory), REFERENCE_INPUT))
        yield {"Storage SCP": name, "Images per second": round(300 / median(durations))}


def measure_response_times() -> Iterator[Row]:
    """Time the responses of a node under load, in milliseconds."""

    def create_row(request: str, durations: list[float]) -> Row:
        return {"Request": request, "Median": round(1000 * median(durations)), "Maximum": round(1000 * max(durations))}

    with (
        create_temporary_directory() as directory,
        Pacs() as pacs,
        NodeProcess(directory / "node", [pacs], quiet_seconds=0.5) as node,
    ):
        files = sorted(ensure_input_directory(REFERENCE_INPUT).iterdir())
        with ThreadPoolExecutor(32) as pool:
            futures = [pool.submit(run_storescu, node.port, *files[offset::32]) for offset in range(32)]
            phases = {
                "C-ECHO with its association, while 32 SCUs store": lambda: all(future.done() for future in futures),
                "The same, while a job runs": lambda: pacs.received,
            }
            for name, is_finished in phases.items():
                durations = []
                while not is_finished():
                    durations.append(time_call(wait_until, lambda: send_c_echo(node.port)))
                    time.sleep(0.05)
                yield create_row(name, durations)
        node.wait_until_idle()
        _insert_job_copies(Database(node.data_directory / "node.sqlite"))
        for path in ("/", "/jobs?state=failed", "/jobs/1", "/metrics"):
            durations = [time_call(node.send_http_get, path, node.token) for _ in range(10)]
            yield create_row(f"`{path}` with 10,000 jobs", durations)


def _insert_job_copies(database: Database) -> None:
    """Insert 10,000 copies of the only job in `database`, with its deliveries."""
    database.execute_update(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 10000)"
        " INSERT INTO jobs (kind, study_uid, sender, stage, state, created_at, touched_at, seconds)"
        " SELECT kind, i, sender, stage, state, created_at, touched_at, seconds FROM n, jobs"
    )
    database.execute_update(
        "INSERT INTO deliveries (job_id, file, sop_class, sender, destination, state)"
        " SELECT jobs.id, file, sop_class, jobs.sender, destination, deliveries.state"
        " FROM jobs, deliveries WHERE jobs.id > 1"
    )


def create_section(measure: Callable[[Path], Iterator[Row]]) -> Section:
    """Return a section that runs `measure` in a temporary directory, with its docstring."""

    @wraps(measure)
    def run_section() -> Iterator[Row]:
        with create_temporary_directory() as directory:
            yield from measure(directory)

    return run_section


# The keys are the values of `make bench ONLY=...`.
SECTIONS = {
    "serve": measure_service_latency,
    "quiet": create_section(measure_quiet_time_delay),
    "workers": create_section(measure_backlog),
    "stages": measure_stage_times,
    "commands": measure_command_times,
    "ingest": measure_ingest_throughput,
    "answers": measure_response_times,
    "features": create_section(measure_revision_times),
    "archive": create_section(measure_archive_times),
    "cohort": create_section(measure_cohort_overhead),
    "revisions": create_section(measure_job_times),
    "web": measure_web_pages,
}

if __name__ == "__main__":
    os.environ["TCP_NODELAY"] = "1"  # otherwise dcmtk, and therefore Orthanc, waits 40 ms on every image
    run_sections(SECTIONS)
