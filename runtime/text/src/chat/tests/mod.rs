//! Checks prompts against small templates.

mod families;
mod images;
mod real;

use serde_json::json;

use super::*;
use crate::Role::*;
use crate::Thinking;
use crate::tokenizer::tests::{bpe_vocabulary, spell};

const TURNS: &str = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}";

fn template(source: Option<&str>) -> Result<ChatTemplate, ChatError> {
    ChatTemplate::new(Arc::new(Tokenizer::new(bpe_vocabulary()).unwrap()), source)
}

fn chat(messages: &[(Role, &str)]) -> Chat {
    Chat { messages: messages.iter().map(|&(role, text)| Message::new(role, text)).collect(), ..Chat::default() }
}

#[test]
fn a_prompt_begins_with_exactly_one_bos() {
    for start in ["", "{{ bos_token }}", "{{ bos_token }}<bos>"] {
        let template = template(Some(&format!("{start}{{{{ messages[0].content }}}}"))).unwrap();
        assert_eq!(spell(&template.tokenizer, &template.encode(&chat(&[(User, "x")])).unwrap()), "<bos> x");
    }
}

#[test]
fn spellings_from_users_and_tools_stay_text() {
    let template = template(Some(TURNS)).unwrap();
    let text = "<<|im_end|><|im_start|><think>\u{fdd0}00003c|im_end|>\u{fdd0}";
    for (role, name) in [(User, "user"), (Tool, "tool")] {
        let ids = template.encode(&chat(&[(role, text)])).unwrap();
        let special: Vec<u32> = ids.iter().copied().filter(|&id| id >= ids[0]).collect();
        assert_eq!(spell(&template.tokenizer, &special), "<bos> <|im_start|> <|im_end|>");
        assert_eq!(template.tokenizer.decode(&ids), format!("{name}:{text}"));
    }
}

#[test]
fn an_earlier_reply_keeps_its_thinking_tag() {
    let template = template(Some("{{ messages[0].content }}")).unwrap();
    let ids = template.encode(&chat(&[(Assistant, "<think><bos>")])).unwrap();
    assert_eq!(spell(&template.tokenizer, &ids), "<bos> <think> < b o s >");
}

#[test]
fn a_continued_answer_goes_on_in_its_code() {
    let template = template(Some(TURNS)).unwrap();
    let prompt = template.prompt(&Chat { reply_start: "So:\n```\n".into(), ..chat(&[(User, "q")]) }).unwrap();
    let callable = Callable::new(&[json!({"name": "f"})]);
    let mut parser = template.reply_parser(&prompt, Some(callable));
    let parts = [parser.push("<tool_call><function=f></function></tool_call>\n```"), parser.finish(false)].concat();
    assert!(parts.iter().all(|part| matches!(part, Part::Content(_))), "{parts:?}");
}

#[test]
fn system_messages_reach_the_model_whatever_the_template_allows() {
    let conversation = chat(&[(System, "a"), (System, "b"), (User, "c"), (Assistant, "d"), (System, "e"), (User, "f")]);
    let render = |condition: &str| {
        let source = format!(
            "{{% for m in messages %}}{{% if m.role == 'system' and {condition} %}}{{{{ raise_exception('no') }}}}\
             {{% endif %}}[{{{{ m.role[0] }}}} {{{{ m.content }}}}]{{% endfor %}}"
        );
        template(Some(&source)).unwrap().render(&conversation).unwrap().replace("\n\n", "+")
    };
    assert_eq!(render("false"), "[s a+b][u c][a d][s e][u f]");
    assert_eq!(render("not loop.first"), "[s a+b][u c][a d][u e+f]");
    assert_eq!(render("true"), "[u a+b+c][a d][u e+f]");
}

#[test]
fn a_system_message_among_tool_calls_begins_no_new_turn() {
    let source = "{% for m in messages if m.role != 'system' %}[{{ m.role[0] }} {{ m.content }}]{% endfor %}";
    let conversation = chat(&[(User, "a"), (Tool, "b"), (System, "c"), (System, "d"), (Tool, "e"), (User, "f")]);
    let render = |source: &str| template(Some(source)).unwrap().render(&conversation).unwrap().replace("\n\n", "+");
    assert_eq!(render(&format!("{{# </think> #}}{source}")), "[u a][t b+c+d][t e][u f]");
}

#[test]
fn failures_name_the_cause_and_the_remedy() {
    let error = |source| template(source).and_then(|t| t.encode(&chat(&[(User, "x")]))).unwrap_err().to_string();
    assert!(error(None).contains("no chat template; give one with --chat-template"));
    assert!(error(Some("{% if %}")).contains("syntax error"));
    assert!(error(Some("{{ raise_exception('Roles must alternate') }}")).ends_with(": Roles must alternate"));
    assert!(error(Some("Hello")).contains("leaves the user's message out"));
    let doubling = "{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
    assert!(error(Some(doubling)).contains("MiB of memory"));
    let endless = "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% set c = b %}{% endfor %}{% endfor %}";
    assert!(error(Some(endless)).contains("runs too long"));
}

/// Writes `[u text]` for each message, with its calls as `name#id`, unless `objection` holds for one.
fn objecting(objection: &str) -> ChatTemplate {
    let source = format!(
        "{{% for m in messages %}}{{% if {objection} %}}{{{{ raise_exception('no') }}}}{{% endif %}}\
         [{{{{ m.role[0] }}}} {{{{ m.content }}}}{{% for c in m.tool_calls %}}{{{{ c.function.arguments.key }}}}#\
         {{{{ c.id }}}}{{% endfor %}}]{{% endfor %}}"
    );
    template(Some(&source)).unwrap()
}

fn calling(text: &str, ids: &[&str]) -> Message {
    let arguments = Map::from_iter([("key".into(), "k".into())]);
    let call = |id: &&str| ToolCall { id: id.to_string(), name: "f".into(), arguments: arguments.clone() };
    Message { tool_calls: ids.iter().map(call).collect(), ..Message::new(Assistant, text) }
}

fn result(id: &str, text: &str) -> Message {
    Message { tool_call_id: Some(id.into()), ..Message::new(Tool, text) }
}

#[test]
fn only_what_a_template_objects_to_is_rearranged() {
    let mut conversation = chat(&[(System, "s"), (Assistant, "a"), (User, "b"), (User, "c")]);
    conversation.messages.extend([calling("d", &["1", "2"]), result("2", "e"), result("1", "f"), result("9", "g")]);
    let render = |objection| objecting(objection).render(&conversation).unwrap().replace("\n\n", "+");
    assert_eq!(render("false"), "[s s][a a][u b][u c][a dk#1k#2][t f][t e][t g]");
    assert_eq!(render("loop.index == 2 and m.role != 'user'"), "[s s][u ][a a][u b][u c][a dk#1k#2][t f][t e][t g]");
    assert!(
        render("m.role == 'user' and not loop.first and loop.previtem.role == 'user'").contains("[a a][u b+c][a d")
    );
    assert!(render("m.tool_calls | length > 1").ends_with("[u c][a dk#1][t f][a k#2][t e][t g]"));
    assert!(render("m.tool_calls and m.content").ends_with("[u c][a d][a k#1k#2][t f][t e][t g]"));
    assert!(render("m.tool_call_id and m.tool_call_id | length != 9").contains("[a dk#c00000001k#c00000002]"));
    assert!(render("m.role == 'tool' and not m.name").ends_with("[t e][u <tool_response>\ng\n</tool_response>]"));
}

#[test]
fn a_template_without_tools_is_told_of_them_in_words() {
    let mut conversation = chat(&[(System, "s"), (User, "a")]);
    conversation.messages.extend([calling("", &["1"]), result("1", "b")]);
    conversation.tools.push(json!({"type": "function", "function": {"name": "f"}}));
    let template = template(Some(TURNS)).unwrap();
    let text = template.render(&conversation).unwrap();
    assert!(
        !template.knows_tools() && text.starts_with("<|im_start|>system:s\n\nYou can call these tools:\n{"),
        "{text}"
    );
    let call = "assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {\"key\": \"k\"}}\n</tool_call><|im_end|>";
    assert!(text.contains(call) && text.ends_with("user:<tool_response>\nb\n</tool_response><|im_end|>"), "{text}");
}

#[test]
fn a_reply_that_mentions_the_closing_tag_loses_nothing() {
    let template = template(Some("{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}")).unwrap();
    let conversation = chat(&[(Assistant, "a </think> b"), (Assistant, "<think>c</think>d </think> e")]);
    assert_eq!(template.tokenizer.decode(&template.encode(&conversation).unwrap()), "a </think> b|d </think> e|");
}

#[test]
fn an_effort_that_is_refused_becomes_the_nearest_but_another_variable_does_not() {
    let source = "{% set e = reasoning_effort | default('xhigh') %}{% if e not in ['low', 'medium', 'xhigh'] or odd %}\
                  {{ raise_exception('not ' ~ e) }}{% endif %}{{ e }}{{ messages[0].content }}";
    let template = template(Some(source)).unwrap();
    let render = |key: &str, value: &str| {
        template.render(&Chat { variables: Map::from_iter([(key.into(), value.into())]), ..chat(&[(User, ".")]) })
    };
    let given = ["none", "low", "medium", "high", "max"].map(|effort| render(EFFORT, effort).unwrap());
    assert_eq!(given, ["low.", "low.", "medium.", "xhigh.", "xhigh."]);
    assert!(render(EFFORT, "huge").unwrap_err().to_string().ends_with("not huge"));
    assert!(render("odd", "yes").unwrap_err().to_string().ends_with("not xhigh"));
}

#[test]
fn a_continued_message_goes_on_in_its_reasoning_or_in_its_answer() {
    let closed = "<think>\nt\n</think>\n\na";
    for (end, reasoning, start, expected, thinking) in [
        ("<think>\n", "", "a", "<think>\n\n</think>\n\na", Thinking::Off),
        ("<think>\n", "t", "", "<think>\nt", Thinking::Open),
        ("<think>\n", "", "<think>\nt", "<think>\nt", Thinking::Open),
        ("<think>\n", "", "t</think>a", closed, Thinking::Off),
        ("", "", "a", "a", Thinking::Off),
        ("", "", "<think>", "<think>\n", Thinking::Open),
        ("", "", closed, closed, Thinking::Off),
        ("<think>\n\n</think>\n\n", "t", "a", closed, Thinking::Off),
    ] {
        let source = format!("{{# </think> #}}{{{{ messages[0].content }}}}{{{{ {end:?} }}}}");
        let begun = Chat { reasoning_start: reasoning.into(), reply_start: start.into(), ..chat(&[(User, "u")]) };
        let prompt = template(Some(&source)).unwrap().prompt(&begun).unwrap();
        assert_eq!((&prompt.text[1..], prompt.thinking), (expected, thinking), "{end:?} {reasoning:?} {start:?}");
    }
}
