from tests.ops.example import Example


def labelled(reduction, weighted=False, smoothing=0.0):
    def args(make, r, w):
        labels = make.integers(w, r)
        labels[1::3] = -100
        weight = make.place(make.normal(w).abs() + 0.5) if weighted else None
        return make(r, w), labels, weight, -100, reduction, smoothing

    return args


def soft(make, r, w):
    target, weight = make.normal(r, w).softmax(-1), make.normal(w).abs()
    return make(r, w), make.place(target), make.place(weight), -100, "mean", 0.1


def spatial(make, r, w):
    return make(r, w, 3), make.integers(w, r, 3), None, 1, "none", 0.0


EXAMPLES = [
    Example("softmax", "last", lambda make, r, w: (make(r, w), -1)),
    Example("softmax", "middle", lambda make, r, w: (make(2, r, w), 1)),
    Example("sum", "all", lambda make, r, w: (make(r, w), None, False, False)),
    Example("sum", "mean_of_rows", lambda make, r, w: (make(r, w), (-1,), True, True)),
    Example("sum", "leading", lambda make, r, w: (make(2, r, w), (0, 1), False, False)),
    Example("sum_squares", "mean", lambda make, r, w: (make(r, w), None, False, True)),
    Example("sum_squares", "rows", lambda make, r, w: (make(r, w), (1,), False, True)),
    Example("sum_squares", "middle", lambda make, r, w: (make(2, r, w), (1,), True, True)),
    Example("cross_entropy", "labels", labelled("mean")),
    Example("cross_entropy", "weights", labelled("mean", weighted=True), variant=True),
    Example("cross_entropy", "sum", labelled("sum"), variant=True),
    Example("cross_entropy", "smoothed", labelled("none", weighted=True, smoothing=0.2)),
    Example("cross_entropy", "probabilities", soft),
    Example("cross_entropy", "spatial", spatial, copies=True),
]
