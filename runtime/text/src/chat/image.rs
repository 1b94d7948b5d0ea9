//! Carries the places of images through a chat template.
//!
//! An image is a mark in a message's content, so it stays among its words however the messages are rearranged. A template
//! that knows images gets each as a part of the content, and what it writes for that becomes the mark again.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::conversation::{Message, Role};

/// It is secret, so no text from outside can spell a mark. No filter trims or escapes it.
static EDGE: LazyLock<String> = LazyLock::new(|| format!("zi{:032x}iz", rand::random::<u128>()));

/// What stands for a chat's image of this index, in the content of a user's message or a tool's result.
pub fn image_mark(index: usize) -> String {
    format!("{0}{index}{0}", *EDGE)
}

/// Whether an image lies where these two texts meet. Templates put nothing between an image and its neighbours.
pub fn meet_at_image(before: &str, after: &str) -> bool {
    before.ends_with(&*EDGE) || after.starts_with(&*EDGE)
}

/// Each run of text, with the index of the image that follows it.
pub(super) fn runs(text: &str) -> impl Iterator<Item = (&str, Option<usize>)> {
    let mut pieces = text.split(EDGE.as_str());
    std::iter::from_fn(move || Some((pieces.next()?, pieces.next().and_then(|index| index.parse().ok()))))
}

/// How a template writes images.
pub(super) struct ImageForm {
    spelling: String,
    /// The roles in whose messages it does.
    roles: Vec<Role>,
}

impl ImageForm {
    /// `render` writes a conversation whose last message has this role and this content.
    pub fn of(render: impl Fn(Role, Value) -> Option<String>) -> Option<Self> {
        let [before, after] = ["0zbefore", "afterz0"];
        let content = parts(&[before, &image_mark(0), after].concat());
        let said = render(Role::User, content.clone())?;
        let (spelling, _) = said.split_once(before)?.1.split_once(after)?;
        // One that knows no parts prints the list.
        if spelling.trim().is_empty() || spelling.contains("type") {
            return None;
        }
        let is_whole = |text: String| [before, spelling, after].iter().all(|piece| text.contains(piece));
        let roles =
            [Role::User].into_iter().chain(render(Role::Tool, content).is_some_and(is_whole).then_some(Role::Tool));
        Some(ImageForm { spelling: spelling.into(), roles: roles.collect() })
    }

    /// Gives parts to those `described` messages that have images and may, and returns those images in order.
    pub fn divide(&self, messages: &[Message], described: &mut Value) -> Vec<usize> {
        let mut images = Vec::new();
        for (index, _) in messages.iter().enumerate().filter(|(_, message)| self.roles.contains(&message.role)) {
            let content = &mut described[index]["content"];
            if let Some(text) = content.as_str().filter(|text| text.contains(&*EDGE)) {
                images.extend(runs(text).filter_map(|(_, image)| image));
                *content = parts(text);
            }
        }
        images
    }

    /// Puts the marks back into what the template wrote, unless that has more or fewer images.
    pub fn marked(&self, written: &str, images: &[usize]) -> Option<String> {
        let mut pieces = written.split(&self.spelling);
        let mut text = pieces.next()?.to_string();
        for &image in images {
            text.extend([&image_mark(image), pieces.next()?]);
        }
        pieces.next().is_none().then_some(text)
    }
}

fn parts(text: &str) -> Value {
    let parts = runs(text).flat_map(|(run, image)| {
        [(!run.is_empty()).then(|| json!({"type": "text", "text": run})), image.map(|_| json!({"type": "image"}))]
    });
    parts.flatten().collect()
}
