//! Reads the environment variables that Hugging Face's own clients use.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use text::SavedTextError;
use ureq::Proxy;
use ureq::http::Uri;

use crate::text_file::tidy;

pub struct Settings {
    /// Without a trailing slash.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub uses_xet: bool,
    pub proxy: Option<Proxy>,
    /// Where the model's artifact will go, if one is to follow the download.
    pub artifacts: Option<PathBuf>,
    /// Whether to take safetensors from a repository that also has GGUF files.
    pub wants_safetensors: bool,
    /// Whether to take the `mmproj` that goes with a GGUF model.
    pub wants_encoder: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|key| std::env::var_os(key), Proxy::try_from_env())
    }

    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>, proxy: Option<Proxy>) -> Result<Self> {
        let set = |key: &str| lookup(key).and_then(tidy);
        let text = |key: &str| set(key).map(|value| value.to_string_lossy().into_owned());
        let is_on = |key: &str| text(key).is_some_and(|v| ["1", "on", "yes", "true"].contains(&&*v.to_lowercase()));
        let user_home = set(system::HOME_VARIABLE).map(PathBuf::from);
        // No shell expands the tilde in a unit file or a Compose file.
        let path = |key: &str| {
            let path = PathBuf::from(set(key)?);
            Some(
                path.strip_prefix("~")
                    .ok()
                    .zip(user_home.as_ref())
                    .map_or(path.clone(), |(rest, home)| home.join(rest)),
            )
        };
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub"));

        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let is_web = endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        ensure!(is_web, "HF_ENDPOINT is {endpoint:?}; set it to an address that starts with https://");

        let token = match text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")) {
            Some(token) => Some(token),
            None => path("HF_TOKEN_PATH").or_else(|| in_home("token")).and_then(|file| saved_token(&file)),
        };
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "the Hugging Face token holds a space or a special character; set HF_TOKEN to the token alone"
        );
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: cache.context("there is no home folder to keep downloads in; set HF_HOME")?,
            token,
            offline: is_on("HF_HUB_OFFLINE"),
            uses_xet: !is_on("HF_HUB_DISABLE_XET"),
            proxy,
            artifacts: None,
            wants_safetensors: false,
            wants_encoder: false,
        })
    }
}

/// Most models need no token, so a file that cannot be read stops nothing.
fn saved_token(file: &Path) -> Option<String> {
    match text::read_saved_text(file, 1) {
        Ok(text) => Some(text.trim().to_owned()).filter(|token| !token.is_empty()),
        Err(SavedTextError::Io(error)) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => {
            tracing::warn!("the Hugging Face token in {file:?} is not used: {error}");
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Result<Settings> {
        Settings::from_variables(|key| variables.iter().find(|pair| pair.0 == key).map(|pair| pair.1.into()), None)
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables =
            [(system::HOME_VARIABLE, "/h"), ("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/f"), ("HF_HUB_CACHE", "/c")];
        let caches = ["/h/.cache/huggingface/hub", "/x/huggingface/hub", "/h/f/hub", "/c"];
        for (count, cache) in (1..).zip(caches) {
            assert_eq!(with(&variables[..count]).unwrap().cache, PathBuf::from(cache));
        }
    }

    #[test]
    fn the_token_comes_from_the_variable_and_then_the_file() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("token"), "saved\r\n").unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        assert_eq!(with(&[home]).unwrap().token.unwrap(), "saved");
        assert_eq!(with(&[home, ("HF_TOKEN", "given")]).unwrap().token.unwrap(), "given");
        let message = with(&[home, ("HF_TOKEN", "secret\nX: y")]).err().unwrap().to_string();
        assert!(message.contains("HF_TOKEN") && !message.contains("secret"), "{message}");
    }

    #[test]
    fn tokens_and_variables_work_as_windows_saves_them() {
        let folder = tempfile::tempdir().unwrap();
        let home = format!("{} \r", folder.path().display());
        let saved = "\u{feff}hf_saved \r\n";
        for bytes in [saved.into(), saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>()] {
            std::fs::write(folder.path().join("token"), bytes).unwrap();
            let settings = with(&[("HF_HOME", &home), ("HF_TOKEN", "\r")]).unwrap();
            assert_eq!(settings.token.unwrap(), "hf_saved");
            assert_eq!(settings.cache, folder.path().join("hub"));
        }
        assert_eq!(with(&[(system::HOME_VARIABLE, "/h"), ("HF_TOKEN", saved)]).unwrap().token.unwrap(), "hf_saved");
    }

    #[test]
    fn an_endpoint_needs_a_scheme() {
        let message = with(&[(system::HOME_VARIABLE, "/h"), ("HF_ENDPOINT", "localhost:1")]).err().unwrap().to_string();
        assert!(message.contains("HF_ENDPOINT"), "{message}");
    }
}
