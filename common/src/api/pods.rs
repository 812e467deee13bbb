//! Lists pods a page at a time, as [`super::pod::Pod`] or as a type that is made from it.

use kube::Client;
use kube::core::params::ListParams;
use kube::core::{ListMeta, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Error, request};

/// A page is held whole while it is parsed.
pub const PAGE_SIZE: u32 = 25;

#[derive(Clone, Copy, Debug)]
pub enum Among<'a> {
    Node(&'a str),
    /// The kubelet's credential is refused this.
    Namespace(&'a str),
}

/// No field has a default: an answer that is not a list must not pass for an empty one.
#[derive(Deserialize)]
struct Page<P> {
    metadata: ListMeta,
    items: Vec<P>,
}

/// The kubelet's credential may list pods with this selector, and with no other.
pub fn on_node(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// The pods that `keep` accepts. With no resource version, the list is never older than the request.
pub async fn list<P: DeserializeOwned>(
    client: &Client,
    among: Among<'_>,
    keep: impl Fn(&P) -> bool,
) -> Result<Vec<P>, Error> {
    let wanted = ListParams::default().limit(PAGE_SIZE);
    let (path, mut wanted) = match among {
        Among::Node(node) => ("/api/v1/pods".into(), wanted.fields(&on_node(node))),
        Among::Namespace(namespace) => (format!("/api/v1/namespaces/{namespace}/pods"), wanted),
    };
    let mut pods = Vec::new();
    loop {
        let call = Request::new(&path).list(&wanted).map_err(kube::Error::BuildRequest)?;
        let page: Page<P> = request(client.request(call)).await?;
        pods.extend(page.items.into_iter().filter(&keep));
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => wanted = wanted.continue_token(&token),
            None => return Ok(pods),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use kube::client::Body;

    use super::*;

    fn server(last_page: &'static str) -> Client {
        let answer = move |request: hyper::Request<Body>| {
            let page = match request.uri().to_string().replace("?&", "?").as_str() {
                "/api/v1/pods?fieldSelector=spec.nodeName%3Dn&limit=25" => {
                    r#"{"metadata":{"continue":"t"},"items":[1,2]}"#
                }
                "/api/v1/pods?fieldSelector=spec.nodeName%3Dn&limit=25&continue=t" => last_page,
                "/api/v1/namespaces/shop/pods?limit=25" => r#"{"metadata":{},"items":[9]}"#,
                other => panic!("{other}"),
            };
            std::future::ready(Ok::<_, Infallible>(hyper::Response::new(Body::from(
                page.as_bytes().to_vec(),
            ))))
        };
        Client::new(tower::service_fn(answer), "default")
    }

    #[tokio::test]
    async fn every_page_is_read_and_one_that_is_no_list_fails_the_whole() {
        let odd =
            async |among, last| list(&server(last), among, |pod: &u8| pod % 2 == 1).await.ok();
        let last = r#"{"metadata":{"continue":""},"items":[3]}"#;
        assert_eq!(odd(Among::Node("n"), last).await, Some(vec![1, 3]));
        assert_eq!(odd(Among::Namespace("shop"), last).await, Some(vec![9]));
        assert_eq!(odd(Among::Node("n"), r#"{"metadata":{}}"#).await, None);
    }
}
