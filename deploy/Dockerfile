# One image for every service. From the top of the repository: docker build -f deploy/Dockerfile -t batchbus .
ARG BASE=python:3.13-slim

FROM ${BASE} AS libraries
COPY requirements/image.txt /source/
RUN python3 -m venv /pip && python3 -m venv --without-pip /opt/batchbus \
 && /pip/bin/pip --python /opt/batchbus/bin/python install -q --no-cache-dir --no-deps --require-hashes -r /source/image.txt

FROM libraries AS product
COPY . /source/
RUN /pip/bin/pip --python /opt/batchbus/bin/python install -q --no-deps --no-build-isolation --prefix /product /source \
 && mkdir -p /product/deploy && cp /source/deploy/image/* /product/deploy/ && chmod -R a+rX /product \
 && mkdir /commands && for name in $(ls /product/bin); do ln -s /opt/batchbus/bin/$name /commands/; done

FROM ${BASE}
RUN groupadd --system --gid 900 batchbus && useradd --system --uid 900 --gid 900 --home-dir /var/lib/batchbus batchbus \
 && install -d -o batchbus -g batchbus -m 700 /var/lib/batchbus
ENV BATCHBUS_DIR=/var/lib/batchbus BATCHBUS_HEALTH=8081
# bash asks in a tenth of the time that Python takes to start.
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m CMD ["bash", "-c", \
  "exec 3<>/dev/tcp/127.0.0.1/${BATCHBUS_HEALTH##*:} && printf 'GET /healthz HTTP/1.0\\r\\n\\r\\n' >&3 && grep -q ' 200 ' <&3"]
COPY --from=libraries /opt/batchbus /opt/batchbus
COPY --from=product /commands /usr/local/bin
COPY --from=product /product /opt/batchbus
USER 900:900
CMD ["batchbus", "--help"]
