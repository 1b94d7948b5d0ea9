//! Serves the chat page's files.

use axum::Router;
use axum::http::header;
use axum::routing::get;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each with its path and its type.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/chat.css", "text/css; charset=utf-8", include_str!("chat.css")),
    ("/chat.js", SCRIPT, include_str!("chat.js")),
    ("/images.js", SCRIPT, include_str!("images.js")),
    ("/saved.js", SCRIPT, include_str!("saved.js")),
    ("/server.js", SCRIPT, include_str!("server.js")),
    ("/settings.js", SCRIPT, include_str!("settings.js")),
    ("/view.js", SCRIPT, include_str!("view.js")),
];

pub fn has(path: &str) -> bool {
    FILES.iter().any(|(own, ..)| *own == path)
}

pub fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, body)| {
        // After an upgrade, a browser must not mix old files with new ones.
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, body)))
    })
}
