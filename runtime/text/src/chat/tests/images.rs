//! Checks where images go in a prompt. `<think>` and `<|im_end|>` stand in for an image's special tokens.

use super::*;

/// Trims each text, and writes images only in a user's message.
const PARTS: &str = "{% for m in messages %}[{% if m.content is string %}{{ m.content }}{% else %}\
                     {% for part in m.content %}{% if part.type == 'text' %}{{ part.text | trim }}\
                     {% elif m.role == 'user' %}IMAGE{% endif %}{% endfor %}{% endif %}]{% endfor %}";

/// In these texts, each digit is the image of that index, which has one token more.
fn laid_out(source: &str, messages: &[(Role, &str)]) -> Result<String, ChatError> {
    let template = template(Some(source)).unwrap();
    let mut chat = chat(messages);
    let marked = |letter: char| letter.to_digit(10).map_or(letter.into(), |index| image_mark(index as usize));
    chat.messages.iter_mut().for_each(|message| message.content = message.content.chars().map(marked).collect());
    let count = messages.iter().flat_map(|(_, text)| text.matches(char::is_numeric)).count();
    let frame = ImageFrame { placeholder: "<absent>", around: &["(<think>".into(), "<|im_end|>)".into()] };
    let lengths = Vec::from_iter(1..=count);
    let (tokens, places) = template.prompt(&chat)?.tokens_with_images(&template.tokenizer, frame, &lengths)?;
    let spell = |(at, &token): (usize, &u32)| match places.iter().find(|place| place.positions.contains(&at)) {
        Some(place) => place.image.to_string(),
        None => String::from_utf8_lossy(template.tokenizer.spelling(token)).into(),
    };
    Ok(tokens.iter().enumerate().map(spell).collect::<String>().replace("(<think>", "(").replace("<|im_end|>)", ")"))
}

#[test]
fn a_template_that_knows_images_gets_them_as_parts() {
    let messages = [(User, "a 1 b 0"), (Assistant, "c"), (Tool, "d 2 e")];
    assert_eq!(laid_out(PARTS, &messages).unwrap(), "<bos>[a(11)b(0)][c][d (222) e]");
}

#[test]
fn images_pass_through_a_template_that_knows_only_text() {
    let source = "{% for m in messages %}[{{ m.content }}]{% endfor %}";
    assert_eq!(laid_out(source, &[(User, "0 a 1")]).unwrap(), "<bos>[(0) a (11)]");
}

#[test]
fn text_that_spells_an_image_stays_text() {
    assert_eq!(laid_out(PARTS, &[(User, "IMAGE0")]).unwrap(), "<bos>[IMAGE(0)]");
}

#[test]
fn an_image_that_is_not_written_once_is_an_error() {
    for source in ["{{ messages[0].content * 2 }}", "{{ messages[0].content[:20] }}"] {
        assert!(matches!(laid_out(source, &[(User, "0")]), Err(ChatError::DropsImages)), "{source}");
    }
}

#[test]
#[ignore = "needs a folder of templates"]
fn published_templates_keep_each_image_in_its_place() {
    let folder = std::path::PathBuf::from(std::env::var_os("POWERINFER_TEMPLATES").expect("set POWERINFER_TEMPLATES"));
    let mut seeing = 0;
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let template = template(Some(&std::fs::read_to_string(&path).unwrap())).unwrap();
        let [first, second, third] = [0, 1, 2].map(image_mark);
        let mut chat =
            chat(&[(User, &format!("one {first}{second} two")), (Assistant, ""), (Tool, &format!("three{third}"))]);
        chat.messages[1].tool_calls.push(ToolCall { id: "1".into(), name: "f".into(), arguments: Map::new() });
        let text = template.render(&chat).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        assert_eq!(Vec::from_iter(image::runs(&text).filter_map(|(_, image)| image)), [0, 1, 2], "{path:?}");
        let expected = match path.file_stem().unwrap().to_str().unwrap() {
            "Qwen3.5-4B" => format!("<|im_start|>user\none {first}{second} two<|im_end|>"),
            "google-gemma-4-31B-it" => format!("<|turn>user\none{first}{second}two<turn|>"),
            _ => continue,
        };
        assert!(template.image_form.is_some() && text.contains(&expected), "{path:?}: {text}");
        seeing += 1;
    }
    assert_eq!(seeing, 2);
}
