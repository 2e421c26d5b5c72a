# Copy this directory, edit model.py and requirements.txt, and then:
#   wormbench image DIRECTORY --tag my-model
#   wormbench run model:MyModel --image my-model
ARG BASE_IMAGE=wormbench-baselines:cpu
FROM ${BASE_IMAGE}

USER root
COPY requirements.txt /model/
RUN pip install --no-cache-dir --requirement /model/requirements.txt
COPY . /model
RUN chmod -R a+rX /model
USER 65534:65534
ENV PYTHONPATH=/model
