"""scikit-learn's usual k-NN pipeline, from file to file: TRAIN TEST TARGET OUT."""

import sys

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def run(train_file, test_file, target, output):
    train, test = pd.read_csv(train_file), pd.read_csv(test_file)
    answers = train.pop(target)
    columns = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        # Dense, since scikit-learn searches sparse rows several times more slowly.
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            make_column_selector(dtype_exclude="number"),
        ),
    )
    learner = KNeighborsRegressor if answers.dtype.kind in "if" else KNeighborsClassifier
    fitted = make_pipeline(columns, learner(n_jobs=-1)).fit(train, answers)
    pd.DataFrame({"prediction": fitted.predict(test)}).to_csv(output, index=False)


if __name__ == "__main__":
    run(*sys.argv[1:])
