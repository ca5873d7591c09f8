//! The least that an aggregated API can do to move a file: one PUT writes it, and one GET reads it.

use std::fs::File;
use std::io::{Read, Write};
use std::pin::Pin;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures::{TryStreamExt, stream};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use openssl::ssl::{Ssl, SslAcceptor, SslFiletype, SslMethod};
use serde_json::json;
use testbed::{Testbed, free_port, service_certificate};
use tokio::net::TcpListener;
use tokio_openssl::SslStream;

const GROUP: &str = "plain.gpujob.dev";
const READ_BYTES: u64 = 256 << 10;

/// Returns the file's URL on the API server.
pub fn start(bed: &Testbed, file: String) -> String {
    let [certificate, key] = service_certificate(&bed.dir, "plain");
    let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).unwrap();
    tls.set_certificate_chain_file(certificate).unwrap();
    tls.set_private_key_file(key, SslFiletype::PEM).unwrap();
    let port = free_port();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || runtime.block_on(serve(port, tls.build(), router(file))));
    bed.kube.register_api(&bed.dir, GROUP, "plain", port);
    // The API server sets no time limit for a subresource of this name.
    format!("https://127.0.0.1:{}/apis/{GROUP}/v1/files/one/proxy", bed.kube.port)
}

fn router(path: String) -> Router {
    let written = path.clone();
    let write = async move |body: Body| {
        let mut file = File::create(&written).unwrap();
        let mut pieces = body.into_data_stream();
        while let Some(piece) = pieces.try_next().await.unwrap() {
            file.write_all(&piece).unwrap();
        }
    };
    let read = async move || {
        let file = File::open(&path).unwrap();
        let pieces = std::iter::from_fn(move || {
            let mut piece = Vec::with_capacity(READ_BYTES as usize);
            let length = (&file).take(READ_BYTES).read_to_end(&mut piece).unwrap();
            (length > 0).then_some(Ok::<_, std::io::Error>(piece))
        });
        Body::from_stream(stream::iter(pieces))
    };
    let discovery =
        json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": format!("{GROUP}/v1"), "resources": []});
    Router::new()
        .route(&format!("/apis/{GROUP}/v1"), get(axum::Json(discovery)))
        .route(&format!("/apis/{GROUP}/v1/files/one/proxy"), get(read).put(write))
}

async fn serve(port: u16, tls: SslAcceptor, router: Router) {
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    while let Ok((connection, _)) = listener.accept().await {
        connection.set_nodelay(true).unwrap();
        let mut connection = SslStream::new(Ssl::new(tls.context()).unwrap(), connection).unwrap();
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(async move {
            if Pin::new(&mut connection).accept().await.is_ok() {
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(connection), service)
                    .await
                    .ok();
            }
        });
    }
}
