"""The real tritonclient, in a process of its own: its descriptors clash with the server's."""

import sys

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

client = triton.InferenceServerClient(sys.argv[1])
signed = {"headers": {"authorization": f"Bearer {sys.argv[2]}"}}


def infer(model, outputs=(), parameters=None, **arrays):
    inputs = [
        triton.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for n, a in arrays.items()
    ]
    return client.infer(
        model,
        inputs,
        outputs=[*map(triton.InferRequestedOutput, outputs)],
        parameters=parameters,
        **signed,
    )


assert client.is_server_live(**signed) and client.is_server_ready(**signed)
assert client.is_model_ready("array", **signed) and not client.is_model_ready("absent", **signed)
assert client.get_server_metadata(**signed).name == "knnd"
described = client.get_model_metadata("table", **signed)
assert [(each.name, each.datatype) for each in described.inputs] == [
    ("size", "FP64"),
    ("colour", "BYTES"),
]

rows = np.array([[1, 1], [4, 4]], np.float32)
assert infer("array", input=rows).as_numpy("prediction").tolist() == [b"near", b"far"]
reply = infer("array", ["probabilities", "classes", "neighbor_ids"], {"k": 2}, input=rows)
assert reply.as_numpy("probabilities").tolist() == [[0.5, 0.5]] * 2
assert reply.as_numpy("classes").tolist() == [b"far", b"near"]
assert reply.as_numpy("neighbor_ids").tolist() == [[0, 1], [1, 0]]
assert infer("table", colour=np.array([[b"blue"]], object), size=np.array([[9]])).as_numpy(
    "prediction"
).tolist() == [20]
assert infer("text", text=np.array([b"good dog"], object)).as_numpy("prediction").tolist() == [True]
try:
    infer("array", input=rows[:, :1].copy())
except InferenceServerException as error:
    print(error.status(), error.message())
