# The baseline image, for CPU or CUDA. `wormbench image` prepares its context and builds it.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS install
ARG TORCH=torch
# One of PyTorch's builds, such as cpu or cu126. Empty leaves the choice to pip.
ARG TORCH_BUILD=cpu
ARG LIBRARIES="cloudpickle lazy-loader numba numpy optuna safetensors scikit-learn torch-geometric"
ARG PIP_NO_INDEX=0
ARG PIP_EXTRA_INDEX_URL=
COPY wheels /wheels
RUN python3 -m venv /opt/venv
# Where the small build cannot be reached, pip's own choice will do. No other build is ever swapped.
RUN test -z "${TORCH_BUILD}" \
    || { python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv \
        && /opt/uv/bin/uv pip install --no-cache --compile-bytecode --python /opt/venv/bin/python \
            --torch-backend "${TORCH_BUILD}" ${TORCH}; } \
    || test "${TORCH_BUILD}" = cpu
RUN /opt/venv/bin/pip install --no-cache-dir --find-links /wheels ${TORCH} ${LIBRARIES}

FROM ${BASE_IMAGE}
COPY --from=install /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
# A worker needs none of the libraries that build data or reports.
COPY wormbench /tmp/wormbench
RUN pip install --no-cache-dir --no-index --no-deps /tmp/wormbench/*.whl && rm -r /tmp/wormbench
USER 65534:65534
ENTRYPOINT ["python", "-m", "wormbench.runner.worker"]
