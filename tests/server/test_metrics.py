"""What a metric's name decides, and what it leaves to the user."""

import numpy as np
import pytest

from trisafed.common.configuration import load_settings
from trisafed.server.rules.metrics import deciding_metric, sign_of
from trisafed.server.rules.scoreboard import Scoreboard
from trisafed.server.rules.scores import Survey, server_score
from trisafed.server.rules.state import State

NAMES = {
    1: "referral_auc cervical_auc eval_accuracy val/acc_epoch mIoU mAP@50 f1_macro hearing_loss_auc"
    " Accuracy/val valAccuracy acc1 top5_accuracy exact_match r2_score c-index rougeL",
    -1: "hd95 brier fid eval_loss dice_loss Loss/test valLoss error_rate cross_entropy brier_score"
    " test_RMSE log_loss wer val_loss/dataloader_idx_0",
    0: "epoch eval_runtime power tower loss_scale accuracy_std neg_log_loss one_minus_dice entropy"
    " score 1 glossary error_reduction потеря",
}


@pytest.mark.parametrize("sign", NAMES)
def test_a_direction_is_known_by_whole_words_or_not_at_all(sign):
    assert {name: sign_of(name) for name in NAMES[sign].split()} == dict.fromkeys(
        NAMES[sign].split(), sign
    )


@pytest.mark.parametrize(
    ("names", "decides"),
    [
        ("epoch eval_loss eval_accuracy eval_runtime", "eval_accuracy"),
        ("epoch eval_dice_loss eval_loss", "eval_loss"),
        ("train_acc val_acc", "val_acc"),
        ("balanced_accuracy accuracy", "accuracy"),
        ("top1_acc top5_acc loss", "loss"),
        ("epoch hd95", "hd95"),
        ("height", "height"),
        ("dice hd95", None),
        ("epoch height", None),
    ],
)
def test_no_metric_decides_by_its_place(names, decides):
    assert deciding_metric(names.split(), None) == decides
    assert deciding_metric(names.split()[::-1], None) == decides


def board_after(scores, **settings):
    board = Scoreboard(load_settings(overrides=settings), "server")
    for number, metrics in enumerate(scores, 1):
        board.record(server_score(number, 0, 1000, metrics))
    return board


@pytest.mark.parametrize("setting", [{"stop.target": 0.9}, {"evaluation.goal": "max"}])
def test_a_target_or_goal_that_may_be_for_another_metric_is_asked_about(setting):
    board = board_after([{"loss": 0.8, "dice": 0.2}], **setting)
    assert (board.best, board.reason_to_stop()) == (None, None)
    assert "set evaluation.metric" in board.question


def test_a_rising_loss_is_no_decline_while_another_metric_improves():
    losses = (1, 2, 3)
    assert board_after([{"loss": loss, "auc": 1 / loss} for loss in losses]).has_declined()
    assert not board_after([{"loss": loss, "auc": loss / 4} for loss in losses]).has_declined()


def test_a_rising_loss_is_no_decline_while_the_accuracy_is_a_little_higher():
    def declines(accuracy):
        later = [{"accuracy": accuracy, "loss": loss} for loss in (0.4, 0.5)]
        return board_after([{"accuracy": 0.875, "loss": 0.3}, *later]).has_declined()

    assert (declines(0.875), declines(0.881)) == (True, False)


def test_the_luckiest_of_many_noisy_scores_is_seldom_delivered_unless_the_decline_is_real():
    def declines(slope, seed):
        losses = 1 + slope * np.arange(100) + np.random.default_rng(seed).normal(0, 0.05, 100)
        board = board_after([{"loss": loss} for loss in losses])
        return board.has_declined() and board.best.round < 90  # a recent one is as good as the last

    assert sum(declines(0, seed) for seed in range(40)) <= 3
    assert all(declines(0.005, seed) for seed in range(40))


def test_learning_a_rare_class_is_progress_although_the_accuracy_falls():
    board = board_after([{"accuracy": 0.97 - n / 30, "loss": 1.4 - n / 5} for n in range(4)])
    assert (board.best.round, board.has_declined()) == (4, False)
    assert board_after([{"accuracy": 0.97, "f1": n / 10} for n in range(4)]).best.round == 4


def test_a_metric_that_is_never_finite_leaves_the_choice_to_the_next():
    scores = [{"accuracy": float("nan"), "loss": loss} for loss in (2, 1, 3)]
    assert board_after(scores).best.round == 2


def test_a_score_without_the_hardest_site_is_compared_on_the_others():
    board = Scoreboard(load_settings(overrides={"stop.plateau": 2}), "clients")
    for number in range(1, 6):
        losses = dict.fromkeys("abcde", 1 / number) | ({} if number == 2 else {"hard": 9})
        survey = Survey(number, 0, 0, set(losses))
        for name, loss in losses.items():
            survey.answer(name, 10, {"loss": loss})
        board.record(survey.result(State()))
    assert (board.best.round, board.reason_to_stop()) == (5, None)


def test_a_model_that_scores_nan_has_declined():
    board = board_after([{"loss": 1}, {"loss": float("nan")}, {"loss": float("inf")}])
    assert board.has_declined()
    assert board.best.round == 1


def test_a_stored_best_that_was_chosen_in_the_wrong_direction_ends_no_run():
    worst, *better = (server_score(n, 0, 1, {"hd95": 10 - n}) for n in range(1, 5))
    board = board_after([], **{"stop.plateau": 3})
    board.restore(worst, better)
    assert (board.best, board.reason_to_stop()) == (None, None)
