"""On ARM, this runs model.nb, and needs Paddle-Lite's Python package.

model.nb has only ARM kernels. So on another machine, this runs the same model in Paddle's executor,
and needs `pip install paddlepaddle==2.6.2`.
"""

import platform
from typing import Any

import numpy as np
from numpy.typing import NDArray


def run(
    files: list[str], feeds: list[dict[str, NDArray[Any]]], outputs: list[str]
) -> list[list[NDArray[Any]]]:
    if platform.machine().lower().startswith(("arm", "aarch64")):
        from paddlelite.lite import MobileConfig, create_paddle_predictor

        config = MobileConfig()
        config.set_model_from_file(files[0])
        predictor = create_paddle_predictor(config)
        results = []
        for feed in feeds:
            for index, array in enumerate(feed.values()):
                predictor.get_input(index).from_numpy(array)
            predictor.run()
            results.append([np.array(predictor.get_output(i).numpy()) for i in range(len(outputs))])
        return results

    import paddle

    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    prefix = files[0].removesuffix(".nb")
    program, _, fetches = paddle.static.load_inference_model(prefix, executor)
    return [executor.run(program, feed, fetches) for feed in feeds]
