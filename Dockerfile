# The time zone database is compiled into the program. The base image brings OpenSSL and the CA certificates.
# Both images must be of one Debian release, since the program is linked against its libraries.
ARG BUILDER=rust:1.95-trixie
ARG BASE=gcr.io/distroless/cc-debian13:nonroot

FROM $BUILDER AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package gpujob

FROM $BASE
COPY --from=build /source/target/release/gpujob /usr/local/bin/gpujob
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/gpujob"]
