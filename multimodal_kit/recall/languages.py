"""The words of each language that say nothing about a topic.

The published stop lists hold words such as "name", "home" and "work", which are just what people
ask a conversation about, and lack greetings. These hold only grammar and small talk. A language
that is missing here is still searched: its common words weigh little because they are common.
"""

# By the name of the language's Snowball stemmer. Accents and case are folded before use.
FUNCTION_WORDS = {
    "english": """a about above after again all also am an and any anything are as at be because
        been before being both but by can could d did didn do does doesn doing don during each else
        ever for from had has have having he her here hers him his how i if in into is isn it its
        just let ll m many may me might more most much must my no nor not now of off on once one
        only or other our ours out over own re really s same shall she should so some something
        such t than that the their theirs them then there these they this those through to too
        under until up us ve very was wasn we were what when where whether which while who whom
        whose why will with would you your yours another tell show give say said see look get
        got go going know think want need like make try sent send shown showed earlier remember
        remind way thing things lot well today""",
    "german": """aber alle als also am an auch auf aus bei bin bis bist da damit dann das dass dem
        den denn der des die dies diese diesem diesen dieser dieses dir doch du durch ein eine
        einem einen einer eines er es etwas für gibt hab habe haben hast hat hatte hier ich ihm ihn
        ihr ihre im in ist kann kannst kein keine können mal man mehr mein meine meinem meinen
        meiner mich mir mit nach nicht noch nochmal nun nur ob oder schon sehr sein seine sich sie
        sind so soll über um und uns unser unsere vom von vor wann war waren warum was welche
        welchem welchen welcher welches wenn wer werden wie wieder wieso wir wird wo wurde zu zum
        zur zeig zeige sag viel heute""",
    "french": """à ai as au aussi autre aux avait avec avez avons c ça ce cela celle celui ces cet
        cette combien comme comment d dans de des donc du elle elles en encore es est et était
        étaient été être il ils j je l la le les leur lui m ma mais me mes moi mon n ne nos notre
        nous on ont ou où par pas peut peux plus pour pourquoi qu quand que quel quelle quelles
        quels qui quoi s sa se ses si son sont sur t ta te tes toi ton tout très tu un une voici
        vos votre vous y montre dis aujourd hui""",
    "spanish": """a al algo aquí como con cual cuáles cuando cuánto de del donde el ella ellos en
        era eran eres es esa ese eso esta está están estaba este esto fue ha había hay he la las le
        les lo los más me mi mis muy ni no nos nuestra nuestro o otra otro para pero por porque
        puede puedes que quien se ser si sin sobre son su sus también te tenía tiene todo tu tus un
        una unos vez y ya yo dime muestra muéstrame hoy""",
    "portuguese": """a ao aos aqui as com como da das de do dos e ela ele eles em era essa esse
        esta estava este eu foi há isso isto já mais mas me meu meus minha minhas muito na não nas
        no nos nossa nosso o onde os ou outra outro para pela pelo pode por porque qual quais
        quando quanto que quem se sem ser seu sobre são sua também tem tinha um uma você mostre""",
    "italian": """a abbiamo ai al alla altro anche ancora c che chi ci come con cosa da dal dalla
        degli dei del dell della delle di dove e ecco era erano gli ha hai ho i il in io l la le
        lei lo loro lui ma mi mia miei mio molto nel nella non nostra nostro o per perché più puoi
        qual quale quali quando quanto quella quello questa questo qui se si sono su sua sul sulla
        suo ti tu tua tuo un una uno mostra dimmi""",
    "dutch": """aan al als ben bij dan dat de deze die dit door een en er had heb hebben heeft het
        hier hij hoe hoeveel ik in is je jij kan kun maar me meer met mij mijn naar niet nog nu of
        om ons onze ook op over te toen tot u uit van voor waar waarom wanneer waren was wat we
        weer wel welk welke werd wie wij zal ze zijn zo laat zien""",
    "swedish": """alla att av blev de dem den denna det detta din du där efter eller en ett från
        för hade han har hon hur här i igen inte jag kan med men mig min mina mitt mycket nu när
        och om oss på sig som så till under upp ut vad var varför vem vi vilka vilken vilket vår
        är visa""",
    "polish": """a aby ale bardzo bo by był była było były ci co czy dla dlaczego do gdzie go i
        ich ile ja jak jaka jaki jakie jego jej jest jeszcze już kiedy kto która które który ma mam
        mi mnie moja moje mojego mój może na nie o od oraz po przez przy się są ta tam te tego tej
        ten to tu ty tym w z za że pokaż""",
    "turkish": """ama bana ben benim bir biz bu bunu çok da daha de diye gibi hangi için ile kaç
        kadar ki kim mi mı mu mü nasıl ne neden nedir nerede neydi o olan onu sen siz şey şu var ve
        veya ya yok göster""",
    "indonesian": """ada adalah aku akan anda apa apakah atau bagaimana berapa bisa dalam dan dari
        dengan di dia ini itu juga kami kamu kapan ke kenapa kita lagi mana mengapa oleh pada saya
        siapa sudah tadi tidak untuk yang tunjukkan""",
    "russian": """а без бы был была были было быть в вам вас вот все всё вы где для до его ее если
        есть ещё же за зачем здесь и из или их к как какая какие какой какого какое каком когда кто
        ли меня мне мои мой моя моей моего моём можешь можно мы на нам нас наш не но ну о об он она
        они оно от очень по почему при про с сколько со снова так там те то того той только том тот
        ты у уже чем что чтобы это этом этот эта я покажи скажи сегодня""",
    "greek": """από αυτή αυτό για δεν είναι ένα η ήταν θα και με μια μου να ο οι ποια ποιο ποιος
        πόσο πότε που πώς σε στη στην στο τα τη την της τι το τον του γιατί""",
    "arabic": """أن أنا أنت أو أي أين إلى التي الذي ذلك على عن في كان كانت كل كم كيف لا لم لماذا
        لي ما ماذا متى مع من هذا هذه هل هنا هو هي و""",
    "hindi": """आप इस उस एक और कब कहाँ का कि कितना किस की के कैसे को कौन क्या क्यों था थी थे ने
        नहीं पर फिर भी मुझे में मेरा मेरी मेरे मैं यह वह वाली से सा हम है हैं हो""",
}

# Mixed freely into any language, so all of it applies to every message.
SMALL_TALK = """
    ah aha alright amazing awesome brilliant bye cheers congrats continue cool done excellent
    fantastic fine glad good goodbye great ha haha hello helpful helps hey hi hm hmm indeed
    interesting lol lovely nah neat nice nope noted oh ok okay perfect please right sense makes
    sorry sounds super sure thank thanks thx true ty understood welcome wonderful wow yeah yep yes
    bitte danke dank vielen genau gut hallo ja klar nein perfekt prima schön toll tschüss weiter
    accord beaucoup bien bonjour génial merci non oui parfait plaît salut
    adiós bueno claro favor genial gracias hola muchas perfecto vale
    obrigada obrigado olá ótimo perfeito sim tchau valeu
    bene ciao grazie mille ottimo perfetto
    bedankt goed graag hoi mooi nee bra hej tack
    cześć dobrze dzięki dziękuję proszę tak
    evet hayır merhaba sağol tamam teşekkür teşekkürler ederim
    bagus baik kasih oke terima
    большое да дальше здравствуйте класс ладно нет ок отлично пожалуйста пока понятно привет
    спасибо хорошо
    γεια ευχαριστώ ναι όχι حسنا شكرا جزيلا مرحبا نعم अच्छा ठीक धन्यवाद नमस्ते शुक्रिया हाँ
    תודה רבה טוב שלום כן לא זה זאת של שלי את מה אני
"""

# Said of every picture, so they tell none from another.
WORDS_FOR_PICTURES = """
    picture pictures photo photos pic pics image images bild bilder foto fotos imagen imagem
    immagine afbeelding zdjęcie resim gambar фото фотография фотографии картинка картинке صورة
    الصورة तस्वीर
"""

# Scripts without spaces, and Korean with its suffixes: these are cut out of a run of characters.
UNSPACED_FILLERS = """
    为什么 為什麼 怎么样 怎么 怎麼 什么 什麼 多少 哪里 那个 这个 那张 这张 一张 一个 一下 我们 你们
    他们 可以 之前 刚才 谢谢 謝謝 多谢 感谢 你好 您好 再见 好的 很好 太好 不错 明白 知道 继续 非常
    照片 图片 圖片 写真 画像 사진 이미지 รูป ภาพ 看看 告诉
    的 了 吗 嗎 呢 吧 啊 嗯 哦 是 在 我 你 您 他 她 它 这 這 那 哪 有 和 也 都 就 很 请 請
    把 给 再 还 又 里
    ありがとうございました ありがとうございます ありがとう どうも こんにちは お願いします ください
    わかりました 分かりました なるほど 了解 はい いいえ いいね どうして なぜ でした ました です ます
    さっき 見せて 教えて もう一度 これ それ あれ この その あの どの どこ いくら 何 私 の は が を に で と か
    감사합니다 고맙습니다 고마워요 고마워 안녕하세요 안녕 알겠습니다 알겠어요 좋아요 좋아 보여줘 주세요
    무엇 뭐야 뭐였 어디 언제 다시 아까 왜 네
    있어요 있어 있습니다 없어요 입니다 이에요 예요 합니다 해요 했어요 이었어 였어
    ขอบคุณ สวัสดี ครับ ค่ะ คะ โอเค ทำไม อะไร เท่าไร ที่ ของ และ ไหม ฉัน คือ นี้ นั้น มาก
"""
