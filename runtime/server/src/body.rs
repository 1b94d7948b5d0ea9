//! Reads a request's body as JSON.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::StreamExt;
use serde_json::Value;

use crate::error::{ApiError, Result, Vendor};
use crate::fields::Field;
use crate::site::Site;
use crate::visit::Visit;

/// Each turn of a chat brings all its images again. Anthropic's own API takes as much.
const BODY_LIMIT_MIB: usize = 32;
/// Twice the tokens of a long context, which a prompt may give as ids.
const MOST_VALUES: usize = 1 << 19;
/// A body's text is kept in this many copies at most, until its reply ends.
const COPIES: usize = 4;
/// What a parsed value takes in all of those.
const VALUE_BYTES: usize = 256;

/// Tells the work on a request that nobody waits for it any more.
struct Waiter(Arc<Visit>);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.leave();
    }
}

/// Parses the body and runs `work` on it, with [`unblocked`].
pub async fn with_body<T: Send + 'static>(
    request: Request,
    site: Arc<Site>,
    work: impl FnOnce(&Field, &Site, Arc<Visit>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let visit = Arc::new(Visit::new(&site.memory));
    let _waiter = Waiter(visit.clone());
    let bytes = read_body(request.into_body(), &site, &visit).await?;
    let work = move || {
        visit.go_on()?;
        let values = most_values(&bytes);
        if values > MOST_VALUES {
            let message = format!("the body has over {MOST_VALUES} commas and opening brackets; send less");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        visit.request.hold(values * VALUE_BYTES)?;
        let parsed = serde_json::from_slice(&without_lone_surrogates(bytes));
        match parsed {
            Ok(body @ Value::Object(_)) => work(&Field::root(&body), &site, visit),
            Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
            Err(error) => Err(ApiError::invalid(format!("the body is not valid JSON: {error}"))),
        }
    };
    unblocked(work).await
}

/// Answers once the body has come, since a connection with a body left in it is closed under the client's next request.
pub async fn refuse(request: Request, site: &Site, error: ApiError) -> Response {
    let vendor = Vendor::of(request.uri().path());
    let mut chunks = request.into_body().into_data_stream();
    let skip = async { while let Some(Ok(_)) = chunks.next().await {} };
    drop(tokio::time::timeout(site.common.options.patience, skip).await);
    error.response(vendor)
}

/// Runs `work` away from the threads that stream replies.
pub async fn unblocked<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let panicked = ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "this request met a bug in PowerInfer");
    tokio::task::spawn_blocking(work).await.unwrap_or(Err(panicked))
}

/// Every value but the outermost follows one of these. Strings count too, since a call's arguments are JSON in a string.
fn most_values(json: &[u8]) -> usize {
    let is_escaped = |rest: &[u8]| [b"002c", b"005b", b"007b"].iter().any(|code| rest.eq_ignore_ascii_case(*code));
    let escaped = json.windows(6).filter(|window| window[0] == b'\\' && window[1] == b'u' && is_escaped(&window[2..]));
    json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() + escaped.count()
}

/// Reads even a body that is refused to its end, since a client that is still writing sees a broken pipe and not our error.
async fn read_body(body: Body, site: &Site, visit: &Visit) -> Result<Vec<u8>> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Ok(Vec::new());
    let read = async {
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| ApiError::invalid(format!("the body cannot be read: {error}")))?;
            let Ok(kept) = &mut bytes else { continue };
            let room = match kept.len() + chunk.len() > BODY_LIMIT_MIB << 20 {
                true => {
                    let message = format!(
                        "the body is larger than {BODY_LIMIT_MIB} MiB; send less, such as fewer or smaller images"
                    );
                    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
                }
                false => visit.request.hold(COPIES * chunk.len()),
            };
            match room {
                Ok(()) => kept.extend_from_slice(&chunk),
                Err(error) => {
                    visit.request.release(COPIES * kept.len());
                    bytes = Err(error);
                }
            }
        }
        Ok::<_, ApiError>(())
    };
    let patience = site.common.options.patience;
    let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive in {patience:?}"));
    tokio::time::timeout(patience, read).await.map_err(late)??;
    bytes
}

/// Clients that cut text by UTF-16 units leave half a character, and send it again at every turn. It becomes U+FFFD.
pub fn without_lone_surrogates(mut json: Vec<u8>) -> Vec<u8> {
    let unit = |json: &[u8], at: usize| {
        u16::from_str_radix(std::str::from_utf8(json.get(at..at + 6)?.strip_prefix(br"\u")?).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(skipped) = json.iter().skip(at).position(|&byte| byte == b'\\') {
        at += skipped;
        match (unit(&json, at), unit(&json, at + 6)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => at += 6,
            (Some(0xD800..=0xDFFF), _) => json[at..at + 6].copy_from_slice(br"\ufffd"),
            _ => {}
        }
        at += 2;
    }
    json
}
