from core.testing import Conformance, FakeClock, tiny_trainer
from hooktrain_ckpt import Checkpoints


class TestConformance(Conformance):
    def plugin(self):
        return Checkpoints(every=4)


def list_checkpoint_steps(run_dir):
    return [int(path.name.removeprefix("step-")) for path in sorted(run_dir.glob("checkpoints/*"))]


def test_saves_at_each_period_and_at_last_step(tmp_path):
    tiny_trainer(tmp_path, Checkpoints(every=10, keep_last=None), duration=35, eval_every=None, log_every=1000).fit()
    assert list_checkpoint_steps(tmp_path) == [10, 20, 30, 35]


def test_time_period_uses_wall_time(tmp_path):
    clock = FakeClock(seconds_per_step=40)
    tiny_trainer(tmp_path, clock, Checkpoints(keep_last=None), clock=clock, eval_every=None).fit()
    assert list_checkpoint_steps(tmp_path) == [8, 16, 21]


def test_keep_every_retains_first_checkpoint_of_each_period(tmp_path):
    tiny_trainer(tmp_path, Checkpoints(every=2, keep_last=2, keep_every="1ep"), duration=23, eval_every=None).fit()
    assert list_checkpoint_steps(tmp_path) == [8, 14, 22, 23]


def test_on_evaluation_saves_at_each_evaluation(tmp_path):
    plugin = Checkpoints(every=None, keep_last=None, on_evaluation=True)
    tiny_trainer(tmp_path, plugin, eval_at=[0, 3], duration="9ep").fit()
    assert list_checkpoint_steps(tmp_path) == [0, 3, *range(7, 64, 7)]
