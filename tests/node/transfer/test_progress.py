from gpuyard.node.transfer.download import download_steps
from gpuyard.node.transfer.endpoint import Endpoint
from gpuyard.node.transfer.scheduler import Scheduler, Timeouts
from gpuyard.node.transfer.upload import upload_steps
from tests.support.faulty_s3 import BUCKET

SIZE = 2**20


def test_a_request_that_is_sent_again_takes_its_bytes_back(mover):
    def fail_once(call):
        if mover.s3.count(call.operation) == 1:
            call.cuts_answer, call.corrupts_body = call.operation == "GetObject", True

    mover.s3.fault, moved, results = fail_once, [], {}
    files = [upload_steps(mover.file("up", SIZE), {}), download_steps(mover.object("down", SIZE))]
    scheduler = Scheduler(Endpoint(mover.aws, BUCKET), [SIZE] * 2, Timeouts(), results.__setitem__, moved.append)
    scheduler.run(files, lambda: None)
    assert [type(each) for each in results.values()] == [str, str]
    assert (sum(moved), sorted(each for each in moved if each < 0)) == (2 * SIZE, [-SIZE, -SIZE // 2])
