FROM python:3.11-slim AS build
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/trisafed
# PyPI's torch brings gigabytes of CUDA. Only torch comes from this index, which lacks our other pins.
RUN /opt/trisafed/bin/pip install --constraint constraints.txt --no-deps \
    --index-url https://download.pytorch.org/whl/cpu torch
COPY . .
# To read CSV, Parquet and image folders: --build-arg EXTRAS=tables,images
ARG EXTRAS=""
RUN /opt/trisafed/bin/pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim
# A new named volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home trisafed \
    && install --directory --owner trisafed --group trisafed --mode 0700 /state /invites /devices
COPY --from=build /opt/trisafed /opt/trisafed
ENV PATH="/opt/trisafed/bin:$PATH"
USER 10001
WORKDIR /home/trisafed
EXPOSE 50051 8050
ENTRYPOINT ["trisafed"]
CMD ["--help"]
