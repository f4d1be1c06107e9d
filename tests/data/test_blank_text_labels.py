from prunelab import load_data
from tests.packets import write_lines


def test_a_group_can_make_a_class_of_the_texts_without_a_label(tmp_path):
    path = write_lines(tmp_path / "mail.csv", ["text,label", "hello,", "buy now,spam", "see you,"])
    data = load_data(path, text="text", group="ham=")
    assert [data.classes[label] for label in data.main.labels] == ["ham", "spam", "ham"]
    assert len(load_data(path, text="text").main) == 1
