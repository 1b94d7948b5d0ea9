//! What a client is told when its request fails.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use engine::generate::GenerateError;
use serde_json::{Value, json};
use text::{ChatError, SampleError};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// Whose errors to imitate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    OpenAi,
    Anthropic,
    Ollama,
}

impl Vendor {
    pub fn of(path: &str) -> Self {
        match path.strip_prefix("/v1").unwrap_or(path) {
            path if path.starts_with("/messages") => Vendor::Anthropic,
            path if path.starts_with("/api/") => Vendor::Ollama,
            _ => Vendor::OpenAi,
        }
    }
}

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
    /// The tokens of a prompt that is too long, and those of the context.
    pub overflow: Option<(usize, usize)>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        ApiError { status, message: message.into(), param: None, code: None, overflow: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        ApiError::new(StatusCode::BAD_REQUEST, message)
    }

    /// `problem` continues a sentence that begins with the parameter's name.
    pub fn about(param: &str, problem: impl std::fmt::Display) -> Self {
        ApiError { param: Some(param.into()), ..ApiError::invalid(format!("`{param}` {problem}")) }
    }

    pub fn too_long(message: String, prompt: usize, context: usize) -> Self {
        ApiError {
            overflow: Some((prompt, context)),
            ..ApiError::invalid(message).with_code("context_length_exceeded")
        }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        ApiError { code: Some(code), ..self }
    }

    pub fn body(&self, vendor: Vendor) -> Value {
        let kind = match (self.status.as_u16(), vendor) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (429, _) => "rate_limit_error",
            (404, Vendor::Anthropic) => "not_found_error",
            (413, Vendor::Anthropic) => "request_too_large",
            (500.., Vendor::Anthropic) => "api_error",
            (500.., _) => "server_error",
            _ => "invalid_request_error",
        };
        let ApiError { message, param, code, .. } = self;
        // Agents and proxies look for each vendor's own words, to know that they should compact the conversation.
        let lead = self.overflow.map(|(prompt, context)| match vendor {
            Vendor::OpenAi | Vendor::Ollama => format!("This model's maximum context length is {context} tokens: "),
            Vendor::Anthropic => {
                format!("prompt is too long: {prompt} tokens > {} maximum; ", context.saturating_sub(1))
            }
        });
        let message = format!("{}{message}", lead.unwrap_or_default());
        match vendor {
            Vendor::OpenAi => json!({"error": {"message": message, "type": kind, "param": param, "code": code}}),
            Vendor::Ollama => json!({"error": message}),
            Vendor::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        }
    }

    pub fn response(&self, vendor: Vendor) -> Response {
        let mut response = (self.status, Json(self.body(vendor))).into_response();
        let extra = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("2"))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(extra);
        response
    }
}

impl From<GenerateError> for ApiError {
    fn from(error: GenerateError) -> Self {
        use GenerateError::*;
        let with = |status| ApiError::new(status, error.to_string());
        match error {
            PromptTooLong { prompt, context } => ApiError::too_long(error.to_string(), prompt, context),
            EmptyPrompt | UnknownToken { .. } | Blind | Misplaced | Sample(SampleError::Constraint(_)) => {
                with(StatusCode::BAD_REQUEST)
            }
            Busy(_) => with(StatusCode::TOO_MANY_REQUESTS).with_code("rate_limit_exceeded"),
            Load(_) | Closed => with(StatusCode::SERVICE_UNAVAILABLE),
            Sample(SampleError::NotFinite) | Refused(_) | Fault(_) => with(StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}

impl From<&ChatError> for ApiError {
    fn from(error: &ChatError) -> Self {
        ApiError::invalid(error.to_string())
    }
}
