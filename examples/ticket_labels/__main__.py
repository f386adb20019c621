"""From a spreadsheet of rules to valid, explained predictions of a scikit-learn model."""

from pathlib import Path

from sklearn.datasets import make_multilabel_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.multiclass import OneVsRestClassifier

import kcompile

rules = kcompile.compile(Path(__file__).with_name("rules.kr"))
features, labels = make_multilabel_classification(2000, n_classes=7, random_state=0)
labels = rules.repair(labels)  # Generated labels know nothing of the rules.
model = OneVsRestClassifier(HistGradientBoostingClassifier(max_iter=30, random_state=0))
probs = model.fit(features[:1000], labels[:1000]).predict_proba(features[1000:])
print(before := rules.report(probs, inputs="probs"))
print(rules.report(rules.predict(probs, inputs="probs")).headline(), "after predict")
print(rules.explain(probs[before.valid.argmin()], inputs="probs"))
