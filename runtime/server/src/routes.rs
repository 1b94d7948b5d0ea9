//! Maps paths to their handlers.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::api::embeddings::{self, Order, Pending};
use crate::api::{self, Call, llama, ollama};
use crate::body::{refuse, unblocked, with_body};
use crate::error::{ApiError, Result, Vendor};
use crate::fields::Field;
use crate::respond::respond;
use crate::service::Service;
use crate::site::{Entry, Site, Work};
use crate::start::start;
use crate::visit::Visit;
use crate::{markdown, page};

type Shared = State<Arc<Site>>;
type Reader = fn(&Field, &Service, &Visit) -> Result<Call>;
type OrderReader = fn(&Field, &Service, &Visit) -> Result<Order>;

pub fn router(site: Arc<Site>) -> Router {
    // llama.cpp's clients leave the prefix out.
    let versioned = Router::new()
        .route("/health", get(health))
        .route("/models", get(model_list))
        .route("/models/{*name}", get(model))
        .route("/chat/completions", generation(api::chat::read))
        .route("/completions", generation(api::completions::read))
        .route("/responses", generation(api::responses::read))
        .route("/responses/{id}", get(stored_response).delete(stored_response))
        .route("/messages", generation(api::messages::read))
        .route("/messages/count_tokens", question(Some(Work::Generate), api::messages::count_tokens))
        .route("/rerank", pooling(Work::Rank, embeddings::rerank))
        .route("/reranking", pooling(Work::Rank, embeddings::rerank));
    page::routes()
        .nest("/v1", versioned.clone().route("/embeddings", pooling(Work::Embed, embeddings::openai)))
        .merge(versioned)
        .route("/v2/rerank", pooling(Work::Rank, embeddings::rerank))
        .route("/embeddings", pooling(Work::Embed, embeddings::unprefixed))
        .route("/embedding", pooling(Work::Embed, embeddings::llama))
        .route("/metrics", get(metrics))
        .route("/markdown", post(render_markdown))
        .route("/completion", generation(llama::completion))
        .route("/infill", generation(llama::infill))
        .route("/tokenize", question(None, llama::tokenize))
        .route("/detokenize", question(None, llama::detokenize))
        .route("/props", get(props))
        .route("/api/chat", generation(ollama::chat))
        .route("/api/generate", generation(ollama::generate))
        .route("/api/embed", pooling(Work::Embed, embeddings::ollama))
        .route("/api/embeddings", pooling(Work::Embed, embeddings::ollama_legacy))
        .route("/api/show", question(None, ollama::show))
        .route("/api/tags", get(async |State(site): Shared| Json(ollama::tags(&site))))
        .route("/api/ps", get(async |State(site): Shared| Json(ollama::loaded(&site))))
        .route("/api/version", get(async || Json(ollama::version())))
        .fallback(async |State(site): Shared, request: Request| {
            let routes = "/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /v1/embeddings, \
                          /v1/rerank and /v1/models, Ollama's /api/chat, /api/generate and /api/embed, and \
                          llama.cpp's /completion, /infill and /embedding";
            let message = format!("there is nothing at {}; this server has {routes}", request.uri().path());
            refuse(request, &site, ApiError::new(StatusCode::NOT_FOUND, message)).await
        })
        .method_not_allowed_fallback(async |State(site): Shared, request: Request| {
            let message = format!("{} does not take {}", request.uri().path(), request.method());
            refuse(request, &site, ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)).await
        })
        .layer(axum::middleware::from_fn_with_state(site.clone(), crate::access::guard))
        .with_state(site)
}

fn json_or_error(outcome: Result<Value>, vendor: Vendor) -> Response {
    outcome.map_or_else(|error| error.response(vendor), |value| Json(value).into_response())
}

/// The server is of use for as long as any of its models is.
async fn health(State(site): Shared) -> Response {
    let statuses: Vec<_> = site.models().iter().map(Entry::status).collect();
    match statuses.iter().map(|status| status.fault.as_deref()).collect::<Option<Vec<_>>>() {
        None => Json(json!({"status": "ok", "loaded": statuses.iter().any(|status| status.is_loaded)})).into_response(),
        Some(faults) => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "error", "error": faults[0]}))).into_response()
        }
    }
}

async fn metrics(State(site): Shared, headers: HeaderMap) -> impl IntoResponse {
    // The same text is valid in both formats.
    let accept = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let kind = match accept.contains("application/openmetrics-text") {
        true => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        false => "text/plain; version=0.0.4; charset=utf-8",
    };
    let statuses: Vec<_> = site.models().iter().map(Entry::status).collect();
    let text = site.common.metrics.encode(&statuses, site.common.fleet.waiting(), site.memory.held_bytes());
    ([(header::CONTENT_TYPE, kind)], text)
}

async fn model_list(State(site): Shared) -> Json<Value> {
    Json(api::model_list(&site))
}

async fn model(State(site): Shared, Path(name): Path<String>) -> Response {
    json_or_error(site.find(Some(&name)).map(|entry| api::model(entry, &site)), Vendor::OpenAi)
}

async fn props(State(site): Shared, uri: Uri) -> Response {
    let mut pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let name = pairs.find(|(key, _)| key == "model").map(|(_, name)| name.into_owned());
    let describe = move || {
        let service = site.service(None, name.as_deref())?;
        Ok(api::with_capabilities(llama::props(&service), &service.model.about))
    };
    json_or_error(unblocked(describe).await, Vendor::OpenAi)
}

async fn render_markdown(State(site): Shared, request: Request) -> Response {
    let rendered = with_body(request, site, |body, _, _| Ok(json!({"html": markdown::render(&body.get("text"))?})));
    json_or_error(rendered.await, Vendor::OpenAi)
}

async fn stored_response(State(site): Shared, method: Method, uri: Uri, Path(id): Path<String>) -> Response {
    let is_streamed = uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true"));
    let found = match method {
        Method::DELETE => api::responses::delete(&id, &site.common.responses),
        _ if is_streamed => Err(ApiError::about("stream", "is not supported for a stored response; get it whole")),
        _ => api::responses::retrieve(&id, &site.common.responses),
    };
    let json = [(header::CONTENT_TYPE, "application/json")];
    found.map_or_else(|error| error.response(Vendor::OpenAi), |text| (json, text).into_response())
}

/// Ollama's older clients say `name`.
fn service_for(work: Option<Work>, body: &Field, site: &Site) -> Result<Arc<Service>> {
    site.service(work, body.first(&["model", "name"]).value.as_str())
}

/// A route that needs a model's tokenizer, and not its weights.
fn question(work: Option<Work>, answer: fn(&Field, &Service) -> Result<Value>) -> MethodRouter<Arc<Site>> {
    post(move |State(site): Shared, request: Request| async move {
        let vendor = Vendor::of(request.uri().path());
        let answered = with_body(request, site, move |body, site, _| answer(body, &*service_for(work, body, site)?));
        json_or_error(answered.await, vendor)
    })
}

fn generation(read: Reader) -> MethodRouter<Arc<Site>> {
    post(move |State(site): Shared, request: Request| async move {
        let vendor = Vendor::of(request.uri().path());
        let started = with_body(request, site, move |body, site, visit| {
            // Ollama's clients load and unload a model of any kind by asking it for nothing.
            let is_empty = |key: &&str| body.get(key).refuse("").is_ok();
            let only_moves =
                vendor == Vendor::Ollama && ["prompt", "suffix", "messages", "images"].iter().all(is_empty);
            let service = service_for((!only_moves).then_some(Work::Generate), body, site)?;
            let Call { job, wire, stream } = read(body, &service, &visit)?;
            Ok((start(service, job, visit)?, wire, stream))
        });
        match started.await {
            Ok((run, wire, stream)) => respond(run, wire, stream, vendor).await,
            Err(error) => error.response(vendor),
        }
    })
}

/// A route for a model that embeds or ranks. When the client leaves, the server drops this future, and the request with it.
fn pooling(work: Work, read: OrderReader) -> MethodRouter<Arc<Site>> {
    post(move |State(site): Shared, request: Request| async move {
        let vendor = Vendor::of(request.uri().path());
        let started = with_body(request, site, move |body, site, visit| {
            let service = service_for(Some(work), body, site)?;
            let order = read(body, &service, &visit)?;
            Pending::start(service, order, visit)
        });
        match async { started.await?.finish().await }.await {
            Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
            Err(error) => error.response(vendor),
        }
    })
}
