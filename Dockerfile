# A site, on the CPU. compose.yaml runs it beside PostgreSQL. This image has never been built.
FROM python:3.11-slim

# PyPI's own build of torch would bring several gigabytes of CUDA.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu "torch<2.16" torchvision
COPY . /source
RUN pip install --no-cache-dir "/source[site,postgres]" \
    && useradd --uid 1000 --create-home demur \
    && install --directory --owner demur --mode 700 /data

USER demur
WORKDIR /data
VOLUME /data
EXPOSE 11112 8044
# For a page behind a proxy. One with a certificate of its own answers only over https.
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8044/health')"]
ENTRYPOINT ["demur", "site"]
CMD ["run", "/data/site"]
