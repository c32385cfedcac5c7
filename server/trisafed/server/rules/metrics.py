"""What a metric's name says for certain: which way is better, and whether it judges the model."""

import re
from collections.abc import Collection

_HIGHER = """accuracy acc auc auroc aucroc rocauc prauc aucpr auprc aupr ap map f1 fscore precision
    recall sensitivity specificity ppv npv tpr tnr dice dsc iou miou jaccard r2 mcc kappa cindex
    concordance bleu rouge rougel rougelsum meteor chrf exactmatch ndcg mrr psnr ssim pearson
    pearsonr spearman spearmanr"""
_LOWER = """loss logloss error err perplexity ppl crossentropy bce nll bpc bpb mse rmse mae mape
    smape msle rmsle wer cer eer fpr fnr brier ece hd hausdorff assd fid lpips crps"""
_SIGNS = dict.fromkeys(_HIGHER.split(), 1) | dict.fromkeys(_LOWER.split(), -1)
_TRAINING = {"train", "training"}
# These may follow a metric's own word. Any other, as in `loss_scale`, makes it something else.
_QUALIFIER = re.compile(
    r"(top|at|k)?\d*|score|rate|mean|avg|average|macro|micro|weighted|epoch|step"
    r"|train(ing)?|val(id(ation)?)?|test|eval|dev|dataloader|idx"
)
_REVERSING = {"neg", "negative", "negated", "minus", "inv", "inverse", "delta"}


def sign_of(metric: str, goal: str | None = None) -> int:
    """1 if more is better, -1 if less is, and 0 if that is not known."""
    if goal:
        return 1 if goal == "max" else -1
    return _SIGNS.get(kind_of(metric), 0)


def kind_of(metric: str) -> str:
    """The known metric that the name ends in, such as `loss` for `val/dice_loss_epoch`."""
    for name in (metric, re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", metric)):  # mIoU, then valLoss
        words = _words(name)
        while words and _QUALIFIER.fullmatch(words[-1]):
            words.pop()
        if words and not _REVERSING.intersection(words):
            for word in (words[-1], words[-1].rstrip("0123456789"), "".join(words[-2:])):
                if word in _SIGNS:
                    return "accuracy" if word == "acc" else word
    return ""


def deciding_metric(names: Collection[str], chosen: str | None) -> str | None:
    """The one by which models are compared, or None if the names leave that open."""
    if chosen:
        return chosen if chosen in names else None
    held_out = [name for name in names if not is_of_training(name)] or names
    known = [name for name in held_out if kind_of(name)]
    for kind in ("accuracy", "loss"):
        found = [name for name in known if kind_of(name) == kind]
        # Beside `eval_loss`, an `eval_dice_loss` is a part of it.
        plain = [n for n in found if sum(not _QUALIFIER.fullmatch(w) for w in _words(n)) == 1]
        for candidates in ({kind}.intersection(found), found, plain):
            if len(candidates) == 1:
                return next(iter(candidates))
    return next((next(iter(some)) for some in (known, held_out) if len(some) == 1), None)


def is_of_training(metric: str) -> bool:
    return bool(_TRAINING.intersection(_words(metric)))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
